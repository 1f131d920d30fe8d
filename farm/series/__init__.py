"""Turns metric events into named series, and decides which series stands for what."""
