"""Reads the checkpoints and outputs that a stage left on its node, and says what it found as events."""
