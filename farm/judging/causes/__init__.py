"""Finds what broke: compares a run's record with those of trusted runs, and ranks what differs."""
