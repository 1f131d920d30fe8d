"""Opens the store, SQLite or PostgreSQL, and brings it to this release's schema."""

import os
import re
import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from sqlalchemy import URL, Connection, create_engine, event, inspect, make_url, text
from sqlalchemy.exc import ArgumentError, SQLAlchemyError

from farm.history.tables import REVISION
from farm.model.paths import farm_home
from farm.util.credentials import history_secrets, is_url
from farm.util.disks import full_disk
from farm.util.errors import FarmError, InputError
from farm.util.masking import KNOWN

_MIGRATION_LOCK = 0x6661726D
_IF_DAMAGED = "if the file is damaged, restore a copy, rescue its runs with sqlite3's `.recover`, or move it away"


def history_url(where: str | None) -> URL:
    where = where or os.environ.get("FARM_HISTORY") or str(farm_home() / "history.db")
    KNOWN.add(history_secrets(where))
    if not is_url(where):
        return URL.create("sqlite", database=str(Path(where).expanduser().absolute()))
    try:
        url = make_url(where)
    except (ArgumentError, ValueError):
        raise InputError("the history's URL is malformed; expected postgresql://USER:PASSWORD@HOST/NAME") from None
    if url.get_backend_name() not in ("sqlite", "postgres", "postgresql"):
        raise InputError(f"history is kept in SQLite or PostgreSQL, not {url.get_backend_name()}")
    return url.set(drivername="postgresql+psycopg") if url.drivername in ("postgres", "postgresql") else url


def is_damage(error: Exception) -> bool:
    """True if SQLite found its file malformed, as opposed to busy or out of reach."""
    cause = getattr(error, "orig", None) or error
    # A damaged length reads as a huge value, and damaged names reach SQLite's own messages.
    return type(cause) in (sqlite3.DatabaseError, sqlite3.DataError, MemoryError, UnicodeDecodeError)


def _replace_damaged_text(connection: sqlite3.Connection, _: object) -> None:
    """Otherwise one byte that is not UTF-8 would fail the whole query."""
    connection.text_factory = partial(str, encoding="utf-8", errors="replace")


class Database:
    def __init__(self, where: str | None, create: bool) -> None:
        url = history_url(where)
        self._sqlite = url.get_backend_name() == "sqlite"
        self.name = str(url.database) if self._sqlite else url.set(query={}).render_as_string(hide_password=True)
        self.url = self.name if self._sqlite else url.render_as_string(hide_password=False)
        """Opens this store from another process. Unlike `name`, it may hold a password."""
        self.refusal = ""
        """If the store could not be migrated, the reason, with which every write then fails."""
        if self._sqlite and not create and not Path(self.name).exists():
            raise InputError(f"there is no history at {self.name} yet; `farm run` makes it")
        if self._sqlite:
            Path(self.name).parent.mkdir(parents=True, exist_ok=True)
        arguments = {"timeout": 60, "isolation_level": None} if self._sqlite else {"connect_timeout": 10}
        try:
            self._engine = create_engine(url, connect_args=arguments, pool_pre_ping=not self._sqlite)
        except ImportError:
            raise InputError("PostgreSQL history needs its driver: pip install 'regression-farm[postgres]'") from None
        if self._sqlite:
            event.listen(self._engine, "connect", _replace_damaged_text)
        with self.transaction(write=False) as connection:
            current = self._revision(connection)
        if current != REVISION:
            try:
                self._migrate()
            except FarmError as error:
                if current is None:
                    raise
                self.refusal = str(error)

    def close(self) -> None:
        self._engine.dispose()

    @contextmanager
    def transaction(self, write: bool) -> Iterator[Connection]:
        if write and self.refusal:
            raise FarmError(self.refusal)
        try:
            with self._engine.begin() as connection:
                if self._sqlite:
                    # A writer takes the lock at once and waits its turn. Upgrading a read lock later could fail.
                    connection.exec_driver_sql("BEGIN IMMEDIATE" if write else "BEGIN")
                yield connection
        except (SQLAlchemyError, MemoryError, UnicodeDecodeError) as error:
            cause = str(getattr(error, "orig", None) or error).partition("\n")[0]
            cause += f"; {_IF_DAMAGED}" * is_damage(error)
            # SQLite reports a quota as an I/O error, and a lack of inodes as a file that it cannot open.
            if self._sqlite and not is_damage(error) and ("disk" in cause or "unable to open" in cause):
                cause = full_disk({"the history": Path(self.name)}) or cause
            raise FarmError(f"cannot {'write' if write else 'read'} the history at {self.name}: {cause}") from None

    def _revision(self, connection: Connection) -> str | None:
        if not inspect(connection).has_table("farm_version"):
            return None
        revision: str | None = connection.scalar(text("SELECT version_num FROM farm_version"))
        if revision is not None and not re.fullmatch(r"(?!0+$)[0-9]{4}", str(revision)):
            raise FarmError(f"the history at {self.name} has the unknown schema {revision!r}; {_IF_DAMAGED}")
        if revision is not None and int(revision) > int(REVISION):
            raise InputError(
                f"the history at {self.name} has schema {revision}, from a newer farm (this one knows {REVISION}); "
                "it was left untouched, so upgrade the farm"
            )
        return revision

    def _migrate(self) -> None:
        from alembic import command
        from alembic.config import Config

        with self.transaction(write=True) as connection:
            if not self._sqlite:
                connection.execute(text("SELECT pg_advisory_xact_lock(:key)"), {"key": _MIGRATION_LOCK})
            config = Config(attributes={"connection": connection})
            config.set_main_option("script_location", str(Path(__file__).with_name("migrations")).replace("%", "%%"))
            command.upgrade(config, REVISION)
