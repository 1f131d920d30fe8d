"""The `farm` command: flags, the terminal and exit statuses, over `farm.api`."""

import io
import sys

from farm.cli.app import app
from farm.cli.terminal import exit_status_of


def main() -> None:
    # A name that the locale cannot spell must not cost the verdict. Standard error escapes such names already.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    sys.exit(exit_status_of(app))
