"""Writes the `farm` logger's records to a run's farm.log."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from farm.util.masking import KNOWN

FORMATTER = logging.Formatter("%(asctime)s %(name)s: %(message)s")


class _FileHandler(logging.FileHandler):
    def format(self, record: logging.LogRecord) -> str:
        return KNOWN.text(super().format(record))

    def handleError(self, record: logging.LogRecord) -> None:
        """A full disk is reported once, as the run's error, and not as a traceback for each line."""


@contextmanager
def logging_to(path: Path) -> Iterator[None]:
    logger, handler = logging.getLogger("farm"), _FileHandler(path, encoding="utf-8", errors="backslashreplace")
    handler.setFormatter(FORMATTER)
    level, propagate = logger.level, logger.propagate
    if not logger.isEnabledFor(logging.INFO):
        # The calling program did not ask for these records, so they must not reach its handlers.
        logger.setLevel(logging.INFO)
        logger.propagate = False
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
        logger.propagate = propagate
        with suppress(OSError):
            handler.close()
