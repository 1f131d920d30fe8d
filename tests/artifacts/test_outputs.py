import json
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

from farm.model.context import Baseline
from tests.artifacts.inspecting import inspected
from tests.helpers.judging import said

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


def problems_in(name, text):
    return said(inspected(lambda: Path(name).write_text(text), kind="infer", outputs=(name,)), "inference")


@pytest.mark.parametrize(
    ("field", "judged"),
    [("sentiment", True), ("candidates", True), ("predicted_duration", True), ("eval_time", False), ("latencyMs", False)],
)  # fmt: skip
def test_only_timings_are_left_out(field, judged):
    rows = [{"y": index, field: float("nan")} for index in range(4)]
    assert ("NaN" in problems_in("out.json", json.dumps(rows))) == judged


@pytest.mark.parametrize("field", ["prediction", "predicted_label", "y_pred"])
@pytest.mark.parametrize("classes", [1, 2])
def test_inputs_that_vary_do_not_hide_constant_predictions(field, classes):
    rows = [{"text": f"review {index}", "y_true": index % 2, field: index % classes} for index in range(8)]
    assert ("is constant" in problems_in("out.json", json.dumps(rows))) == (classes == 1)


@pytest.mark.parametrize("header", ["file,score\n", ""])
@pytest.mark.parametrize(("last", "fails"), [("0.3", False), ("nan", True), ("", True)])
def test_a_table_with_a_column_of_text(header, last, fails):
    found = problems_in("out.csv", f'{header}"a, b.png",0.1\nc.png,0.2\nd.png,{last}\n')
    assert ("NaN" in found) == fails == bool(found)
