"""Memory-maps a NumPy .npy file, alone or unpacked from an .npz."""

from pathlib import Path

import numpy as np

from farm.artifacts.contents import Contents
from farm.artifacts.tensors import Tensor, cut_short


def read_numpy(path: Path, head: bytes) -> Contents | None:
    if not head.startswith(b"\x93NUMPY"):
        return None
    if b"'|O'" in head.partition(b"\n")[0]:
        with path.open("rb") as file:
            file.seek(-1, 2)
            if file.read(1) != b".":
                raise cut_short(path, "its pickle does not reach its end")
        return Contents.unread(path.name, "its last byte, which ends an array of pickled objects")
    try:
        return Contents(weights={path.stem: Tensor.of(np.load(path, mmap_mode="r", allow_pickle=False))})
    except (ValueError, EOFError):
        raise cut_short(path, "its array is not all there") from None
