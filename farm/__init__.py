"""What a training script may call. Standard library only, Python 3.9 and later."""

from .channel import report, should_stop

__all__ = ["report", "should_stop"]
__version__ = "0.1.0"
