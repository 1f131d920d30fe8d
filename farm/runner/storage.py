"""The suite's `storage`: a path that all nodes share, or an S3 URI."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from farm.util.errors import FarmError


@contextmanager
def open_stored(storage: str, name: str, mode: str) -> Iterator[IO[bytes]]:
    try:
        if "://" in storage:
            from pyarrow.fs import FileSystem

            system, root = FileSystem.from_uri(storage)
            opener = system.open_output_stream if mode == "wb" else system.open_input_stream
            with opener(f"{root.rstrip('/')}/{name}") as file:
                yield file
        else:
            path = Path(storage, name)
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open(mode) as file:
                yield file
    except ImportError:
        raise FarmError("S3 storage needs pyarrow on every node: pip install 'regression-farm[s3]'") from None
    except (OSError, ValueError) as error:
        verb = "write to" if mode == "wb" else "read from"
        raise FarmError(f"cannot {verb} the storage {storage.rpartition('@')[2]}: {error}") from None
