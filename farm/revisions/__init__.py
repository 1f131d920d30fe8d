"""Runs a suite on other revisions of the user's repository, to compare and to bisect."""
