"""Lets a user who may only read a history use one that is not migrated yet, through a migrated copy of it."""

from collections.abc import Iterator
from contextlib import closing, contextmanager

from sqlalchemy import insert, inspect, select

from farm.history.backfill import BATCH, summarise_old_stages
from farm.history.database import Database
from farm.history.tables import metadata
from farm.util.cleanup import temporary_folder


@contextmanager
def private_copy(original: Database, refusal: str) -> Iterator[Database]:
    """What was written to the copy would be lost, so each write fails with `refusal`."""
    with temporary_folder() as folder, closing(Database(str(folder / "history.db"), create=True)) as copy:
        with copy.transaction(write=True) as target, original.transaction(write=False) as source:
            for table in (each for each in metadata.sorted_tables if inspect(source).has_table(each.name)):
                for rows in source.execute(select(table).execution_options(yield_per=BATCH)).partitions():
                    target.execute(insert(table), [row._asdict() for row in rows])
        summarise_old_stages(copy)
        copy.refusal = refusal
        yield copy
