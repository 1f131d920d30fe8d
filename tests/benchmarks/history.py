"""What a year of history costs a run: python -m tests.benchmarks.history [sqlite] [postgres]"""

import argparse
import tempfile
import time
from contextlib import ExitStack, closing
from statistics import median

from sqlalchemy import create_engine, text

from farm.history.database import history_url
from farm.history.store import History
from tests.helpers.histories import generate, key_of
from tests.helpers.postgres import new_database, postgres_server

SHORT = 10


def seconds(work, *arguments):
    began = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - began


def measure(name, short, long, jobs, nights):
    generate(short, jobs, SHORT)
    generate(long, jobs, nights)
    keys = [key_of(job) for job in range(min(jobs, 40))]
    with closing(History(short)) as young, closing(History(long)) as old:
        # The two take turns, so that the machine's load falls on both alike.
        times = [[[seconds(each.look_up_baseline, key) for each in (young, old)] for _ in range(5)] for key in keys]
        best = [list(map(min, zip(*turns, strict=True))) for turns in times]
        then, now = map(median, zip(*best, strict=True))
        print(f"{name}: a look-up takes {then * 1e3:.1f} ms after {SHORT} nights and {now * 1e3:.1f} ms after {nights}")
        print(f"  ratio {now / then:.2f}; for the worst job, {max(late / early for early, late in best):.2f}")
        print(f"  reading every summary: {seconds(lambda: sum(map(len, old.summaries('nightly')))):.1f} s")
    with create_engine(history_url(short)).begin() as connection:
        connection.execute(text("DELETE FROM farm_series"))
        count = connection.execute(text("DELETE FROM farm_summaries")).rowcount
    print(f"  summarising an old stage: {seconds(lambda: History(short).close()) / count * 1e3:.1f} ms", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stores", nargs="*", metavar="sqlite|postgres")
    parser.add_argument("--jobs", type=int, default=200)
    parser.add_argument("--nights", type=int, default=365)
    arguments = parser.parse_args()
    for store in arguments.stores or ("sqlite", "postgres"):
        with ExitStack() as stack:
            if store == "postgres":
                server = stack.enter_context(postgres_server())
                places = new_database(server), new_database(server)
            else:
                folder = stack.enter_context(tempfile.TemporaryDirectory())
                places = f"{folder}/short.db", f"{folder}/long.db"
            measure(store, *places, arguments.jobs, arguments.nights)
