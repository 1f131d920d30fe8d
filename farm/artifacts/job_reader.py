"""Summarises the arrays of Orbax, Keras, Flax and NumPy checkpoints.

This is a script for the job's own Python, which has the libraries that wrote them. So it imports nothing of the farm
and runs on Python 3.9. It imports neither JAX nor Keras, runs no saved code, and holds one block of an array at a time.
Its argument is a JSON file that lists checkpoints, and it writes what it finds to `answer.json` beside that file.
"""

from __future__ import annotations

import json
import math
import sys
import tempfile
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

_BLOCK, _SAMPLES = 1 << 24, 16
_GOLDEN_RATIO = 0.6180339887
# Keras numbers a layer's variables. These are their names, by the start of the layer's class.
_KERAS_VARIABLES = {
    ("dense", "conv", "einsum_dense", "depthwise_conv"): {1: "kernel", 2: "kernel bias"},
    ("embedding",): {1: "embeddings"},
    ("layer_normalization", "group_normalization"): {2: "gamma beta"},
    ("batch_normalization",): {4: "gamma beta moving_mean moving_variance"},
    ("cell",): {2: "kernel recurrent_kernel", 3: "kernel recurrent_kernel bias"},
}


def summarise(array: Any) -> dict[str, Any]:
    """Returns the fields of `farm.events.artifacts.ArraySummary`."""
    import numpy as np

    shape = tuple(array.shape)
    size, done, squares, digest, signs, sample = math.prod(shape), 0, 0.0, 0, 0, []
    # Evenly spaced places could all lie in one column.
    places = sorted({int(n * _GOLDEN_RATIO % 1 * size) for n in range(_SAMPLES)}) if size > _SAMPLES else range(size)
    found, rows, dtype = set(), max(_BLOCK // max(math.prod(shape[1:]), 1), 1), ""
    for start in range(0, max(shape[0], 1) if shape else 1, rows):
        block = np.asarray(array[start : min(start + rows, shape[0])] if shape else array[()]).reshape(-1)
        dtype = block.dtype.name
        digest = zlib.crc32(block.tobytes(), digest)
        values = np.abs(block) if block.dtype.kind == "c" else block.astype(np.float64)
        if not np.isfinite(values).all():
            found |= {str(each) for each in np.unique(values[~np.isfinite(values)])}
            values = np.where(np.isfinite(values), values, 0)
        signs = zlib.crc32(np.packbits(values < 0).tobytes(), signs)
        squares += float(values @ values)
        sample += [float(values[place - done]) for place in places if done <= place < done + block.size]
        done += block.size
    numbers = {"digest": digest, "signs": signs, "norm": min(math.sqrt(squares), sys.float_info.max), "sample": sample}
    return {"shape": shape, "dtype": dtype, "non_finite": sorted(found), **numbers}


def _name(keys: list[str]) -> str:
    """Leaves out Orbax's name for a lone item, and the box in which Flax keeps a variable."""
    keys = keys[1:] if keys[0] == "default" and keys[1:] else keys
    return ".".join(keys[:-1] if keys[-1] in ("value", "raw_value") and keys[:-1] else keys)


def _orbax(folder: Path) -> Iterator[tuple[str, Any]]:
    import tensorstore

    for index in sorted(folder.rglob("_METADATA")):
        item, metadata = index.parent, json.loads(index.read_bytes())
        store: dict[str, Any] = {"driver": "file", "path": f"{item}/"}
        if metadata.get("use_ocdbt", (item / "manifest.ocdbt").exists()):
            store = {"driver": "ocdbt", "base": store}
        spec: dict[str, Any] = {"driver": "zarr3" if metadata.get("use_zarr3") else "zarr", "kvstore": store}
        if metadata.get("store_array_data_equal_to_fill_value"):
            # A chunk that was never written would otherwise be read as zeros.
            spec["fill_missing_data_reads"] = False
        for leaf in metadata["tree_metadata"].values():
            keys, value = [str(each["key"]) for each in leaf["key_metadata"]], leaf["value_metadata"]
            if not value.get("skip_deserialize") and value["value_type"] in ("jax.Array", "np.ndarray", "scalar"):
                name = _name([*item.relative_to(folder).parts, *keys])
                yield name, tensorstore.open({**spec, "path": ".".join(keys)}, open=True, read=True)


def _hdf5(path: Path, config: Any, answer: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    import h5py

    def walk(group: Any, names: list[str]) -> Iterator[tuple[str, Any]]:
        for key, member in group.items():
            if isinstance(member, h5py.Dataset):
                if member.attrs.get("dtype") == "bfloat16":
                    import ml_dtypes

                    member = member[...].view(ml_dtypes.bfloat16)
                elif member.dtype.kind not in "biufc" or member.shape is None:
                    continue
                yield ".".join([*names, _variable(group, key)]), member
            elif key in ("vars", "layers", "model_weights"):
                yield from walk(member, names)
            elif names or key != "metrics":
                is_layer = "vars" in member and "optimizer" not in member.name
                yield from walk(member, [*names, str(member["vars"].attrs.get("name", key)) if is_layer else key])

    with h5py.File(path, "r") as file:
        if "keras_version" not in file.attrs and "vars" not in file and "layers" not in file:
            return
        config = config or json.loads(file.attrs.get("model_config", "{}"))
        # A subclass need not train all of its layers, and its config does not list them.
        if config.get("class_name") in ("Sequential", "Functional"):
            answer["frozen"] = sorted(_frozen_layers(config))
        yield from walk(file, [])


def _variable(group: Any, key: str) -> str:
    owner = group.name.split("/")[-2].lstrip("_")
    if owner.endswith("optimizer") and key == "0":
        return "iterations"
    known = next((names for kinds, names in _KERAS_VARIABLES.items() if owner.startswith(kinds)), {})
    return known[len(group)].split()[int(key)] if key.isdecimal() and len(group) in known else key


def _frozen_layers(config: Any) -> Iterator[str]:
    if isinstance(config, dict) and config.get("trainable") is False and "name" in config:
        yield config["name"]
    for each in config.values() if isinstance(config, dict) else config if isinstance(config, list) else ():
        yield from _frozen_layers(each)


def _keras(path: Path, answer: dict[str, Any], scratch: Path) -> Iterator[tuple[str, Any]]:
    if path.is_dir():
        for file in sorted(path.glob("*.weights.h5")):
            yield from _hdf5(file, json.loads((path / "config.json").read_bytes()), answer)
    elif path.suffix == ".keras":
        with zipfile.ZipFile(path) as archive, tempfile.TemporaryDirectory(dir=scratch) as folder:
            archive.extractall(folder)
            yield from _keras(Path(folder), answer, scratch)
    else:
        yield from _hdf5(path, None, answer)


def _flax(path: Path) -> Iterator[tuple[str, Any]]:
    import msgpack
    import numpy as np

    def array_of(extension: Any) -> Any:
        shape, dtype, data = msgpack.unpackb(extension.data)
        if dtype not in np.sctypeDict:
            import ml_dtypes

            dtype = getattr(ml_dtypes, dtype)
        return np.frombuffer(data, dtype).reshape(shape)

    def walk(node: Any, keys: list[str]) -> Iterator[tuple[str, Any]]:
        if isinstance(node, dict) and "__msgpack_chunked_array__" in node:
            chunks = [array_of(each) for each in node["chunks"].values()]
            yield _name(keys), np.concatenate(chunks).reshape(list(node["shape"].values()))
        elif isinstance(node, dict):
            for key, value in node.items():
                yield from walk(value, [*keys, str(key)])
        elif isinstance(node, msgpack.ExtType) and node.code in (1, 3):
            yield _name(keys or ["values"]), array_of(node)
        elif type(node) is int and keys[-1:] == ["step"]:
            yield _name(keys), np.asarray(node)

    yield from walk(msgpack.unpackb(path.read_bytes(), strict_map_key=False), [])


def _numpy(path: Path) -> Iterator[tuple[str, Any]]:
    import numpy as np

    with np.load(path, allow_pickle=False) as arrays:
        for name in arrays.files:
            if (array := arrays[name]).dtype.kind in "biufc":
                yield name.replace("/", "."), array


def read(path: Path, kind: str, scratch: Path) -> dict[str, Any]:
    """The answer has `arrays`, or says what is `damaged`, or which library is `missing`."""
    answer: dict[str, Any] = {"arrays": {}}
    readers = {"orbax": _orbax, "keras": lambda path: _keras(path, answer, scratch), "flax": _flax, "numpy": _numpy}
    name = ""
    try:
        for name, array in readers[kind](path):
            # TensorStore opens an array in the background.
            answer["arrays"][name] = summarise(array.result() if kind == "orbax" else array)
            name = ""
    except ImportError as error:
        return {"missing": error.name}
    except (OSError, ValueError, KeyError, TypeError, AttributeError, RuntimeError, zipfile.BadZipFile) as error:
        # h5py reports damage as an OSError with no number. One with a number is the machine's fault.
        if getattr(error, "errno", None) and not isinstance(error, FileNotFoundError):
            raise
        if kind == "numpy":
            # It holds pickled objects. The farm checks such a file by itself.
            return {}
        return {"damaged": f"the array {name} cannot be read" if name else "its list of arrays cannot be read"}
    return answer


if __name__ == "__main__":
    request = Path(sys.argv[1])
    answers = [read(Path(path), kind, request.parent) for path, kind in json.loads(request.read_bytes())]
    request.with_name("answer.json").write_text(json.dumps(answers))
