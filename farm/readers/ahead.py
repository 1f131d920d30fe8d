"""Reads a large file in a process of its own, since reading it takes as long as judging it."""

from __future__ import annotations

import fcntl
import multiprocessing
import signal
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from multiprocessing.connection import Connection

from farm.events import Event, Metrics
from farm.util.errors import FarmError

_BATCH, _PIPE_BYTES = 512, 1 << 20


def read_ahead(events: Iterator[Event]) -> Iterator[Event]:
    """`events` must not have been started."""
    forking = multiprocessing.get_context("fork")
    ours, theirs = forking.Pipe(duplex=False)
    with suppress(OSError):
        # With room for many batches, neither process waits for the other's slow moments.
        fcntl.fcntl(theirs.fileno(), fcntl.F_SETPIPE_SZ, _PIPE_BYTES)
    reader = forking.Process(target=_send_all, args=[events, theirs, ours], daemon=True)
    reader.start()
    theirs.close()
    try:
        while batch := ours.recv():
            if isinstance(batch, Exception):
                raise batch
            for each in batch:
                if type(each) is tuple:
                    values, step, source, rank, line, time = each
                    yield Metrics(values=values, step=step, source=source, rank=rank, line=line, time=time)
                else:
                    yield each
    except EOFError:
        raise FarmError("the process that read the file was killed, so it was not judged to its end") from None
    finally:
        ours.close()
        reader.kill()
        reader.join()


def _send_all(events: Iterator[Event], connection: Connection, other_end: Connection) -> None:
    other_end.close()
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    with suppress(BrokenPipeError):
        try:
            while batch := list(islice(events, _BATCH)):
                # Tuples pickle many times faster.
                connection.send(
                    [(e.values, e.step, e.source, e.rank, e.line, e.time) if type(e) is Metrics else e for e in batch]
                )
            connection.send(None)
        except Exception as error:
            connection.send(error)
