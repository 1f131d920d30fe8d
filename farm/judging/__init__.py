"""Feeds a stage's events to its checks, live or from saved files."""
