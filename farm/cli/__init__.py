"""The `farm` command: flags, the terminal and exit statuses, over `farm.api`."""

import os
import sys

from farm.cli.app import app
from farm.cli.guard import guarding_output
from farm.cli.terminal import exit_status_of
from farm.util.credentials import credentials, passwords_in
from farm.util.masking import KNOWN


def main() -> None:
    # A usage error quotes the arguments, before any command has learned which of them is a URL.
    KNOWN.add(credentials(os.environ).union(*map(passwords_in, sys.argv)))
    with guarding_output():
        sys.exit(exit_status_of(app))
