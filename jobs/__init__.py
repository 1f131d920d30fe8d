"""Bundled training, resume, conversion and inference programs."""
