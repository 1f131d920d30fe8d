"""The `farm` command. Each command imports what it needs only when it runs, so that `--help` is quick."""

from __future__ import annotations

import atexit
import gc
import io
import os
import sys

from farm.util.errors import FarmError


def main() -> None:
    # Collecting among the imports' objects, as they are made and again at exit, is much of a short command's time.
    gc.set_threshold(50_000)
    atexit.register(gc.freeze)
    # A name that the locale cannot spell must not cost the verdict. Standard error escapes it already.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    from farm.cli.app import app

    try:
        app()
    except FarmError as error:
        print(f"farm: {error}", file=sys.stderr)
        sys.exit(error.exit_status)
    except KeyboardInterrupt:
        sys.exit(130)
    except OSError as error:
        print(f"farm: {error.strerror or error}" + (f": {error.filename}" if error.filename else ""), file=sys.stderr)
        sys.exit(FarmError.exit_status)
    except Exception as error:
        if os.environ.get("FARM_DEBUG"):
            raise
        # Python's own exit status, 1, would read as a regression.
        print(f"farm: internal error: {type(error).__name__}: {error} (FARM_DEBUG=1 shows where)", file=sys.stderr)
        sys.exit(FarmError.exit_status)
