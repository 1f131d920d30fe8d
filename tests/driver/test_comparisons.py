import pytest

from farm.driver.comparisons import keep_comparison, summarise
from farm.model.causes import Comparison, ModuleRow
from farm.model.context import Trace
from farm.model.curve import Curve
from farm.model.paths import StageFolder

NOISE = "within float noise, from `attention` on"


def run(factor=1.0, onset=12):
    values = [(factor if step >= onset else 1) / step for step in range(1, 41)]
    return Trace(run="r", curves={"loss": Curve(list(range(1, 41)), values)}, leads={"loss": "loss"})


STEADY, VARYING = [run()] * 3, [run(1.02), run(0.98), run()]


@pytest.mark.parametrize(
    ("first", "own", "others", "outcome", "summary"),
    [
        ("identical", run(), STEADY, "identical", "bit-identical in the first 3 updates, and every loss is equal up to step 40"),
        ("identical", Trace(), STEADY, "identical", "bit-identical in the first 3 updates; no later loss could be compared"),
        ("identical", run(1.001), STEADY, "different", "loss first differs at step 12, by 0.1%, although the first 3 updates match"),
        ("identical", run(1 + 1e-7), STEADY, "noise", "within float noise, from step 12 on; the first 3 updates match"),
        ("identical", run(1.01), VARYING, "unknown", "the first 3 updates match; loss first differs at step 12, by 1%, but from there the other runs vary too"),
        ("noise", run(1.0001), STEADY, "noise", f"{NOISE}; no loss differs by more than 0.01% up to step 40"),
        ("noise", run(1.2), STEADY, "different", "loss differs by 20% at step 12, although the first 3 updates differ only by rounding"),
        (None, run(), STEADY, "unknown", "every loss is equal up to step 40; only the curves could be compared"),
        (None, run(1.01), STEADY, "different", "loss first differs at step 12, by 1%; only the curves could be compared"),
        (None, run(1.01), STEADY[:1], "unknown", "loss first differs at step 12, by 1%; only the curves could be compared"),
        (None, run(1.01), VARYING, "unknown", "no loss differs by more than 1%; only the curves could be compared"),
    ],
)  # fmt: skip
def test_the_later_losses_have_a_say_in_the_outcome(first, own, others, outcome, summary):
    found = summarise(first and Comparison(outcome=first, summary=NOISE, updates=3), own, others)
    assert (found.outcome, found.summary) == (outcome, summary)


def test_rounding_that_grows_gradually_or_flips_a_printed_digit_is_still_noise():
    grown, coarse, flipped = run(), run(), run()
    grown.loss.values = [value * (1 + 1e-7 * 1.45**step) for step, value in enumerate(grown.loss.values)]
    coarse.loss.values[-1], flipped.loss.values[-1] = 0.003, 0.004
    for own, others in ((grown, STEADY), (flipped, [coarse] * 3)):
        assert summarise(Comparison(outcome="noise", summary=NOISE, updates=3), own, others).outcome == "noise"


def test_there_is_no_outcome_without_another_run_or_anything_to_compare():
    assert summarise(Comparison(), run(), []) is None and summarise(None, Trace(), [Trace()]) is None


def test_the_folder_gives_back_the_record_and_the_comparison_or_none_if_they_are_damaged(tmp_path):
    folder, trace = StageFolder(tmp_path), run()
    comparison = Comparison(modules=[ModuleRow(name="a", type="Linear", state="parts", distance=0.5)])
    trace.facts = {"record": {"norm": float("inf")}, "weights": "not needed"}
    keep_comparison(folder, trace, comparison)
    assert (folder.read_record().facts, folder.read_record().loss) == ({"record": {"norm": float("inf")}}, trace.loss)
    assert folder.read_comparison() == comparison
    folder.comparison.write_text('{"modules": 5}')
    assert folder.read_comparison() is None
