"""The plain data that every layer shares: plans, verdicts, results and paths."""
