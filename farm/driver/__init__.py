"""Places a plan's stages on Ray and gathers their verdicts."""
