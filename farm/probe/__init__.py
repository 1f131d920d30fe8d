"""Runs inside the job's own Python processes. Standard library only, Python 3.9 and later.

It is imported as `_farm.probe`, since the job may have another `farm` or none; so its imports are relative.
"""
