"""Turns what trainers already write, logs and metric files, into events."""
