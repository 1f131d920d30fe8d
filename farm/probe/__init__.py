"""The probe, which runs inside the job's own Python processes. Standard library only, Python 3.9 and later.

The job may have another `farm` package, or none, so this one is loaded as `_farm.probe` and uses relative imports.
"""
