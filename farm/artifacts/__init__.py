"""Reads the checkpoints and outputs that a stage left on its node, and reports what they hold as events."""
