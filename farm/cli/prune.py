"""`farm prune`."""

from typing import Annotated

from typer import Option

from farm.cli import arguments
from farm.cli.terminal import print_notes, say
from farm.util.errors import FarmError
from farm.util.text import parse_age, show_bytes

_DEFAULT_KEEP = 10


def prune(
    keep: Annotated[int | None, Option(min=0, metavar="N", help="Keep the last N runs of each suite.")] = None,
    older_than: Annotated[str | None, Option(metavar="TIME", help="Only runs that ended this long ago: 30d.")] = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Print what would go, and remove nothing.")] = False,
) -> None:
    """Remove old run folders and their checkpoints. By default, 10 runs of each suite stay."""
    from farm.driver import pruning
    from farm.model.plan import Retention

    age = arguments.seconds("--older-than", older_than, parse_age)
    retention = Retention(keep=_DEFAULT_KEEP if keep is None and age is None else keep, older_than=age)
    done = pruning.prune(retention, dry_run=dry_run)
    print_notes(done.notes)
    for run, size in done.removed:
        facts = ", ".join(filter(None, (run.suite, show_bytes(size), "its --out folder stays" * run.is_link)))
        say(f"{'would remove' if dry_run else 'removed'} {run.id} ({facts})")
    for run, why in done.spared:
        say(f"kept {run.id}: {why}")
    say(done.total(dry_run))
    if done.problems:
        raise FarmError("\n".join(done.problems))
