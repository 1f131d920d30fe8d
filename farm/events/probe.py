"""Events that only the probe gives."""
