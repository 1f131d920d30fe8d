"""Formats other than torch's and safetensors: what can be checked is checked, and the rest is said."""

import gzip
import io
import json
import os
import pickle
import re
import struct
import tarfile
import tempfile
import zipfile
import zlib
from pathlib import Path

import msgpack
import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from tests.artifacts.inspecting import inspected
from tests.artifacts.test_checkpoints import Trap, problems
from tests.helpers.judging import report, said


def saved(value):
    file = io.BytesIO()
    torch.save(value, file)
    return file.getvalue()


def zipped(members, compression=zipfile.ZIP_STORED):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w", compression) as archive:
        for name, data in members.items():
            archive.writestr(name, data)
    return file.getvalue()


def tarred(name, data):
    file, entry = io.BytesIO(), tarfile.TarInfo(name)
    entry.size = len(data)
    with tarfile.open(fileobj=file, mode="w") as archive:
        archive.addfile(entry, io.BytesIO(data))
    return file.getvalue()[: 512 + -(-len(data) // 512) * 512 + 1024]


def state(value=1.0):
    return {"policy.weight": torch.tensor([value, 2.0] * 100)}


def sb3(value=1.0, moment=1.0, **options):
    members = {"data": "{}", "pytorch_variables.pth": saved({}), "_stable_baselines3_version": "2.7.0"}
    members |= {"policy.pth": saved(state(value) | {"trap": Trap()}), "policy.optimizer.pth": saved(state(moment))}
    return zipped(members, **options)


def npz(value):
    file = io.BytesIO()
    np.savez_compressed(file, **{"dense/kernel": np.array([value, 2.0])})
    return file.getvalue()


def gguf(value):
    header = b"GGUF" + struct.pack("<IQQ", 3, 1, 1) + struct.pack("<Q1sIIQQ2s", 1, b"k", 9, 8, 1, 2, b"ab")
    header += struct.pack("<Q1sIQIQ", 1, b"w", 1, 64, 0, 0)
    return header + bytes(-len(header) % 32) + np.full(64, value, np.float32).tobytes()


def torchscript(value):
    module, file = torch.nn.Linear(2, 2), io.BytesIO()
    torch.nn.init.constant_(module.weight, value)
    torch.jit.save(torch.jit.script(module), file)
    return file.getvalue()


HDF5 = b"\x89HDF\r\n\x1a\n" + bytes([0, 0, 0, 0, 0, 8, 8, 0]) + bytes(24) + struct.pack("<Q", 400) + b"x" * 352
# With a user block, the header records a base address, and an end that includes the block.
HDF5_AFTER_BLOCK = b"a user block".ljust(1024) + HDF5[:24] + struct.pack("<QQQ", 1024, 0, 1424) + HDF5[48:]
READ = {
    "ppo.zip": sb3,
    "deflated.zip": lambda value: sb3(value, compression=zipfile.ZIP_DEFLATED),
    "weights.npz": npz,
    "model.gguf": gguf,
    "script.pt": torchscript,
    "model.tar": lambda value: tarred("run/model.pt", saved(state(value))),
    "model.tar.gz": lambda value: gzip.compress(tarred("../model.pt", saved(state(value)))),
    "model.pt.gz": lambda value: gzip.compress(saved(state(value))),
}
UNREAD = {
    "model.keras": zipped({"config.json": "{}", "model.weights.h5": HDF5}),
    "model.h5": HDF5,
    "block.h5": HDF5_AFTER_BLOCK,
    "added.h5": bytes(512) + HDF5,
    "model.onnx": b"\x08\x08\x3a\x64" + b"x" * 100 + b"\x42\x02\x10\x11",
    "model.msgpack": msgpack.packb({"params": {"kernel": b"x" * 100}}),
    "model.pkl": pickle.dumps({"params": np.ones(9), "trap": Trap()}),
    "tensors.pkl": pickle.dumps(state()),
    "model.joblib": b"\x80\x04cjoblib.numpy_pickle\nNumpyArrayWrapper\n" + b"\xff" * 100 + b".",
    "small.joblib": zlib.compress(pickle.dumps(np.arange(99))),
    "model.json": b'{"learner": {"trees": [1, 2, 3]}}',
    "lines.json": b'{"tree": [1, 2]}\n{"tree": [3, 4, 5, 6, 7]}',
    "pickle4.bin": pickle.dumps({"params": np.ones(9)}, 4),
    "pickle2.bin": pickle.dumps({"params": np.ones(9)}, 2),
    "tuple.bin": pickle.dumps((100, {"params": np.ones(9)}), 2),
    "other.tar": tarred("weights.dat", b"x" * 999),
    "other.zip": zipped({"weights.dat": b"x" * 999}),
}
WHOLE = UNREAD | {name: make(1.0) for name, make in READ.items()}


def verdict_on(files, path=None, **options):
    def write():
        for name, data in files.items():
            Path(name).parent.mkdir(parents=True, exist_ok=True)
            Path(name).write_bytes(data)

    return inspected(write, kind="convert", checkpoint=path or next(iter(files)), **options)


@pytest.mark.parametrize("name", READ)
def test_tensors_that_can_be_read_are_checked(name, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", tempfile.mkdtemp(dir=tmp_path))
    verdict = verdict_on({name: READ[name](1.0)})
    assert (verdict.status, report(verdict, "checkpoint").note) == ("passed", "")
    assert "1 non-finite tensor" in said(verdict_on({f"nan/{name}": READ[name](np.nan)}), "checkpoint")
    assert not Path("sprung").exists() and not os.listdir(tempfile.tempdir)


@pytest.mark.parametrize("name", [*UNREAD, "model.bin", "model.tflite"])
def test_any_other_format_passes_with_a_note(name):
    verdict = verdict_on({name: UNREAD.get(name, b"some format of its own")})
    assert verdict.status == "passed" and not Path("sprung").exists()
    assert re.match(rf"not checked for NaN.*: {name} \(checked: ", report(verdict, "checkpoint").note)


@pytest.mark.parametrize("name", WHOLE)
def test_an_empty_or_truncated_file_fails_in_our_own_words(name):
    size = len(WHOLE[name])
    for length in (0, 9, size // 2, size - 1) if not name.endswith(".tar") else (0, 600, size - 1024):
        message = said(verdict_on({f"{length}/{name}": WHOLE[name][:length]}), "checkpoint")
        assert ("damaged or cut short" if length else "is empty") in message, length
        assert not re.search(r"Error|arg is|Ran out|not a zip", message)


@pytest.mark.parametrize("name", ["model.bin", "model.dat"])
@pytest.mark.parametrize("start", [b"\x80\x02", b"\x80\x03.", b"\x80\x04\x95", b"\x80\x05}", b"PK", b"\x78\x9c"])
def test_raw_numbers_that_happen_to_begin_like_a_format_pass(name, start):
    for seed in range(20):
        assert verdict_on({f"{seed}/{name}": start + np.random.default_rng(seed).bytes(400)}).status == "passed"


def test_a_zip_that_is_cut_just_after_a_zip_inside_it():
    whole = zipped({"policy.pth": saved(state()), "policy.optimizer.pth": saved(state())})
    assert "cut short" in said(verdict_on({"a.zip": whole[: len(saved(state())) + 99]}), "checkpoint")


def test_damage_inside_a_zip():
    assert "non-finite tensor" in said(verdict_on({"a.zip": sb3(moment=np.inf)}), "checkpoint")
    assert "checksum" in said(verdict_on({"b.zip": sb3().replace(b"2.7.0", b"2.7.1")}), "checkpoint")
    assert "lacks policy.pth" in said(verdict_on({"c.zip": sb3().replace(b"policy.pth", b"polizy.pth")}), "checkpoint")
    assert "300 of the 400 bytes" in said(verdict_on({"d.keras": zipped({"w.h5": HDF5[:300]})}), "checkpoint")
    assert "holds no weights" in said(verdict_on({"e.keras": zipped({"config.json": "{}"})}), "checkpoint")


@pytest.mark.parametrize(
    ("name", "data"),
    [("model.pt", b"out of memory"), ("model.dat", bytes(999)), ("model.ckpt", bytes(9) + saved(state())[9:])],
    ids=["text", "zeros", "head lost"],
)
def test_rubbish_is_no_unknown_format(name, data):
    assert "damaged or cut short" in said(verdict_on({name: data}), "checkpoint")


def test_folders():
    unknown = verdict_on({"a/config.json": b"{}", "a/params/d/0af3": b"data", "a/done": b""}, "a")
    assert unknown.status == "passed" and "params/d/0af3" in report(unknown, "checkpoint").note
    assert "cut short" in said(verdict_on({"b/tf_model.h5": HDF5[:99]}, "b"), "checkpoint")
    for number, rest in enumerate(({"tokenizer.model": b"x"}, {"optimizer.pt": saved(state()), "stats.dat": b"x"})):
        files = {f"c{number}/{name}": data for name, data in ({"config.json": b"{}"} | rest).items()}
        assert "holds no weights" in said(verdict_on(files, f"c{number}"), "checkpoint")


@pytest.mark.parametrize(("vae", "expected"), [(1.0, ""), (np.nan, "non-finite"), (None, "holds no weights in vae")])
def test_a_diffusers_pipeline_needs_every_component(vae, expected):
    def write():
        for name in ("unet", "vae", "scheduler"):
            Path("out", name).mkdir(parents=True)
        index = {"_class_name": "Pipeline", "safety_checker": [None, None], "scheduler": ["diffusers", "DDPM"]}
        for name, value in (("unet", 1.0), ("vae", vae)):
            index[name] = ["diffusers", "Model"]
            Path("out", name, "config.json").write_text("{}")
            if value is not None:
                save_file(state(value), f"out/{name}/diffusion_pytorch_model.safetensors")
        Path("out/model_index.json").write_text(json.dumps(index))

    found = problems(write)
    assert expected in found and bool(found) == bool(expected)


def test_a_conversion_that_cannot_be_compared_says_so():
    Path("ppo.zip").write_bytes(sb3())
    verdict = verdict_on({"a.onnx": UNREAD["model.onnx"]}, source_checkpoint="ppo.zip")
    assert (verdict.status, [each.code for each in verdict.warnings]) == ("passed", ["not-compared"])
    asked = verdict_on({"b.onnx": UNREAD["model.onnx"]}, checks={"checkpoint": {"source": "ppo.zip"}})
    assert [each.code for each in asked.findings] == ["not-compared"]
    assert verdict_on({"same.pt": saved(state())}, source_checkpoint="ppo.zip").status == "passed"
    assert "differs" in said(verdict_on({"other.pt": saved(state(3.0))}, source_checkpoint="ppo.zip"), "checkpoint")
