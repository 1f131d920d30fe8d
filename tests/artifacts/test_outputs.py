import json
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

from farm.checks.context import Baseline
from tests.artifacts.inspecting import inspected
from tests.judging import said

VALUES = np.random.default_rng(0).normal(size=(6, 4))
SAVERS = {
    "json": lambda path, x: Path(path).write_text(
        json.dumps({"logits": x.tolist(), "seconds": float(np.random.rand())})
    ),
    "jsonl": lambda path, x: Path(path).write_text(
        "\n".join(json.dumps({"id": i, "y": row}) for i, row in enumerate(x.tolist()))
    ),
    "npy": np.save,
    "safetensors": lambda path, x: save_file({"logits": x}, path),
    "txt": np.savetxt,
}


def verdict_of(kind, values, baseline=None, again=None, **settings):
    path = f"out.{kind}"
    Path(path).unlink(missing_ok=True)

    def repeat():
        SAVERS[kind](path, again)
        return ""

    return inspected(
        lambda: SAVERS[kind](path, values), {"inference": settings}, 1, repeat, baseline, kind="infer", outputs=(path,)
    )


@pytest.mark.parametrize("kind", SAVERS)
class TestEachFormat:
    def test_against_a_reference(self, kind):
        SAVERS[kind](f"expected.{kind}", VALUES)
        assert verdict_of(kind, VALUES * 1.0001, matches=f"expected.{kind}").status == "passed"
        assert "at [0, 0]" in said(verdict_of(kind, VALUES * 1.1, matches=f"expected.{kind}"), "inference")

    def test_not_finite_and_constant(self, kind):
        assert "NaN" in said(verdict_of(kind, np.where(VALUES > 1, np.nan, VALUES)), "inference")
        assert "all 24 values" in said(verdict_of(kind, VALUES * 0), "inference")
        assert "all 6 rows" in said(verdict_of(kind, np.tile(VALUES[0], (6, 1))), "inference")

    def test_against_the_baseline(self, kind):
        history = Baseline(recent=[verdict_of(kind, VALUES).trace] * 3)
        assert verdict_of(kind, VALUES * 1.001, history).status == "passed"
        assert "away from the last good run" in said(verdict_of(kind, VALUES + 0.2, history), "inference")

    def test_repeating(self, kind):
        assert verdict_of(kind, VALUES, again=VALUES, repeat=True).status == "passed"
        assert "a second run" in said(verdict_of(kind, VALUES, again=VALUES + 1, repeat=True), "inference")


@pytest.mark.parametrize(
    ("text", "expected"),
    [("a cat\na dog\n", ""), ("a cat\na cow\n", "'a cow' at [1], not 'a dog'"), ("the\nthe\n", "constant"), ("\n", "is empty"), (None, "does not exist")],
)  # fmt: skip
def test_text(text, expected):
    Path("expected.txt").write_text("a cat\na dog\n")
    checks = {"inference": {"matches": "expected.txt"}}
    problems = said(
        inspected(lambda: text and Path("out.txt").write_text(text), checks, kind="infer", outputs=("out.txt",)),
        "inference",
    )
    assert expected in problems and bool(problems) == bool(expected)
