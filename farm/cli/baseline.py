"""`farm baseline export` and `farm baseline import`."""

from collections import Counter
from pathlib import Path
from typing import Annotated

from typer import Argument, Option, Typer

from farm.cli import arguments
from farm.cli.terminal import print_notes, say
from farm.util.errors import InputError, did_you_mean
from farm.util.text import plural, show_bytes, show_names

app = Typer(no_args_is_help=True, rich_markup_mode=None, help="Move trusted runs between histories, in a file.")
File = Annotated[Path, Argument(metavar="FILE", help="A JSON file, such as baselines.json.", show_default=False)]


@app.command("export")
def export(
    file: File,
    suite: Annotated[str | None, Option(metavar="NAME", help="Only the suite of this name. Default: all.")] = None,
    history: arguments.HistoryAt = None,
) -> None:
    """Write the trusted runs that make today's baselines, with no secret and no local path."""
    from farm.history import open_history
    from farm.history.baseline_file import write_baselines
    from farm.model.context import MIN_RUNS

    with open_history(history) as store:
        if suite is not None and suite not in (suites := store.suites()):
            raise InputError(f"the history has no suite {suite!r}{did_you_mean(suite, suites)}")
        stages = store.export_baselines(suite)
    print_notes(store.notices)
    if not stages:
        raise InputError(f"the history at {store.name} has no trusted run to export; `farm run --repeat 3` makes some")
    write_baselines(file, stages)
    counts, accepted = Counter(each.baseline for each in stages), {each.baseline for each in stages if each.accepted}
    few = [each for each in stages if counts[each.baseline] < MIN_RUNS and each.baseline not in accepted]
    if names := sorted({f"{each.job} / {each.stage} on {each.hardware}" for each in few}):
        print_notes([f"these have a baseline of under {MIN_RUNS} runs, which is still learning: {show_names(names)}"])
    runs, size = plural(len({each.run for each in stages}), "run"), show_bytes(file.stat().st_size)
    say(f"exported {plural(len(counts), 'baseline')} from {runs} to {file} ({size})")


@app.command("import")
def import_(file: File, history: arguments.HistoryAt = None) -> None:
    """Add a file's trusted runs to the history. Those that it has already are left as they are."""
    from farm.history import open_history
    from farm.history.baseline_file import read_baselines
    from farm.model.paths import farm_home, make_home

    # The whole file is checked first, so that a bad one neither makes a store nor migrates one.
    stages = read_baselines(file)
    with open_history(history, create=True) as store:
        if Path(store.name).parent == farm_home():
            make_home()
        done = store.import_baselines(stages)
    known = f"; {done.known} were there already" * bool(done.known)
    accepted = f", and {done.accepted} of those are now accepted" * bool(done.accepted)
    say(f"imported {plural(done.added, 'trusted stage run')} into {store.name}{known}{accepted}")
