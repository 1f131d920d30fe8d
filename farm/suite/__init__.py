"""Reads a suite file into a plan."""
