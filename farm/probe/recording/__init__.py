"""The recorder, which keeps a small fingerprint of each part of training. `farm.judging.causes` reads what it sends."""
