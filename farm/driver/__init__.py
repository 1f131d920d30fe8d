"""The life of a run: the order of its jobs and stages, their retries, and their results."""
