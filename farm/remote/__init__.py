"""Runs a sweep whose driver is elsewhere: on a cluster's head, through Ray's jobs API, or in a Slurm job."""
