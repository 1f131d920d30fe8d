"""Runs a sweep through Ray's jobs API, with the driver on the cluster's head."""
