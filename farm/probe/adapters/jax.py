"""Notes where Orbax saves. Nothing inside `jit` can be seen, so the checks read those checkpoints afterwards."""

from typing import Any

from .. import job_notes
from ..imports import when_imported


def _on_save(_: Any, checkpointer: Any, directory: Any, *__: Any, **___: Any) -> None:
    job_notes.note_save(directory)


def _attach_to_orbax(orbax: Any) -> None:
    for name in ("Checkpointer", "AsyncCheckpointer"):
        job_notes.HOOK.after(orbax, f"{name}.save", _on_save)


def attach(_: Any) -> None:
    job_notes.note_python()
    # `orbax` is a namespace package, whose import cannot be hooked.
    when_imported("orbax.checkpoint", _attach_to_orbax)
