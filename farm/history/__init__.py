"""Past runs, and the baselines that they make."""
