"""Finds the first value in which two runs differ, and says what can be told of it from the values alone."""
