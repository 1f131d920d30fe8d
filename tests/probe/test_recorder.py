"""The recorder and the comparison, on a real model that is trained once for each change."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from farm.events.codec import read_events
from farm.judging.causes.comparison import compare
from farm.model.context import Baseline
from tests.helpers.judging import judge
from tests.probe.test_hook_failures import failures, probed

PROGRAM = Path(__file__).parents[1] / "programs" / "recorded.py"
# The part of the first cause, and what it must say.
FAULTS = {
    "unshuffled": ("data", "no longer shuffles"),
    "mixed_up": ("data", r"field 1 .*the same samples in another order.* code has changed in collate_fn"),
    "no_bias": ("model", r"bias of `blocks.0.attention.out` \(and 1 more\) is absent"),
    "eps": ("model", r"eps of the LayerNorm `blocks.0.norm` .* is 0.1; it was 1e-05"),
    "relu": ("model", r"`blocks.0.mlp.1` .* is a ReLU; it was a GELU"),
    "wide_init": ("model", r"initial values of `head.weight` differ \(10 times"),
    "seed": ("model", "the seed"),
    "frozen": ("model", r"frozen: 1 parameter \(embed.weight\)"),
    "autocast": ("precision", "autocast around `Model` is bfloat16; it was off"),
    "unscaled": ("forward", r"^`blocks.0.attention` \(Attention\) .* from the same input and weights, from update 1"),
    "no_residual": ("forward", r"^`blocks.0` .* no longer runs Add; the code of Block.forward has changed"),
    "eval_mode": ("forward", r"`blocks.1` .* in eval mode"),
    "nan_forward": ("forward", r"^`Model` .*NaN"),
    "smoothing": ("loss", "label_smoothing of cross_entropy is 0.2; it was 0"),
    "undivided": ("loss", "2 times the last good run's .*2 micro-batches"),
    "detached": ("backward", r"no gradient reaches `blocks.1.norm.*code of Block.forward has changed"),
    "clipped": ("backward", "limit of clip_grad_norm_ is 0.01; it was 10"),
    "never_cleared": ("backward", "zero_grad is no longer called"),
    "lr": ("optimizer", r"\(lr\) is 0.03; it was 0.01"),
    "left_out": ("optimizer", r"no optimizer holds 1 parameter \(head.bias\)"),
    "decay_on_norms": ("optimizer", "weight_decay for 4 parameters .* all of LayerNorm, is 0.1; it was 0"),
    "scheduler_twice": ("schedule", "takes 2 steps for each update; it took 1"),
    "late_data": ("data", "the batch differs from update 12 on"),
    "late_eval": ("forward", "`Model` .* into eval mode at update 13"),
    "late_frozen": ("model", r"\(head.weight, head.bias\) become frozen at update 13"),
    "late_smoothing": ("loss", "label_smoothing of cross_entropy is 0.5; it was 0 when the run began"),
    "late_lr": ("schedule", "leaves its schedule at update 13"),
    "fused+renamed+lr": ("optimizer", r"\(lr\) is 0.03"),
    "compiled+smoothing": ("loss", "the loss is .* although the model's outputs are the same"),
    "unseeded+relu": ("model", "is a ReLU; it was a GELU"),
    "unseeded+wide_init": ("model", "initial values of `head.weight`"),
    "unseeded+no_residual": ("forward", r"in `blocks.0`, the code of Block.forward has changed"),
    "unseeded+never_cleared": ("backward", "zero_grad is no longer called"),
}
HARMLESS = ["fused", "renamed", "checkpointing", "foreach", "logging", "compiled", "compiled_in_place", "reordered"]
TRUSTED = ["healthy+1", "healthy+2", "healthy+3", "unseeded+1", "unseeded+2", "unseeded+3"]
OTHERS = ["unseeded+fused", "nan_gradient", "keeps_graphs", "large", "offset", "inner_autocast"]
OTHERS += ["by_hand", "by_hand+unscaled", "by_hand+lr", "calibrated", "calibrated+lr"]
OTHERS += ["by_methods", "by_methods+edited_part", "by_methods+edited_attribute"]


class Runs:
    def __init__(self, folder, names):
        probed(folder, PROGRAM, ",".join(names))
        self.folders = {name: folder / str(place) for place, name in enumerate(names)}
        self.traces = [judge(self.events(name)).trace for name in TRUSTED]

    def events(self, name):
        return list(read_events(self.folders[name] / "events"))

    def verdict(self, name, checks=None):
        assert not failures(self.events(name))
        trusted = self.traces[3:] if name.startswith("unseeded") else self.traces[:3]
        return judge(
            self.events(name), {"speed": False, "memory": False} | (checks or {}), baseline=Baseline.of(trusted)
        )

    def record(self, name):
        return judge(self.events(name)).trace.facts["record"]


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    return Runs(tmp_path_factory.mktemp("recorded"), [*TRUSTED, *FAULTS, *HARMLESS, *OTHERS])


@pytest.mark.parametrize("name", FAULTS)
def test_the_first_difference_is_the_change_that_was_made(runs, name):
    part, words = FAULTS[name]
    comparison = runs.verdict(name).comparison
    first = comparison.causes[0]
    assert (comparison.outcome, first.part) == ("different", part) and re.search(words, first.message), first


@pytest.mark.parametrize("name", [name for name in FAULTS if not name.startswith("unseeded")])
def test_a_stage_that_fails_has_its_cause_first(runs, name):
    verdict = runs.verdict(name, {"loop": False, "modes": False, "weights": False})
    assert verdict.status == "regressed" and verdict.causes[0].part == FAULTS[name][0], verdict.causes


@pytest.mark.parametrize("name", ["unscaled", "relu", "no_residual", "smoothing", "lr", "clipped", "wide_init"])
def test_what_follows_from_the_cause_is_left_out(runs, name):
    assert len(runs.verdict(name).comparison.causes) == 1


@pytest.mark.parametrize("name", HARMLESS)
def test_a_harmless_change_passes_and_is_no_cause(runs, name):
    verdict = runs.verdict(name)
    assert (verdict.status, verdict.causes, verdict.comparison.causes) == ("passed", [], [])
    assert verdict.comparison.outcome in ("identical", "noise")


def test_a_change_of_the_data_that_the_first_losses_hide_is_still_described(runs):
    first = runs.verdict("offset").comparison.causes[0]
    assert first.part == "data" and "field 0 (the inputs) (mean" in first.message, first


@pytest.mark.parametrize(("edit", "function"), [("edited_part", "Attention.forward"), ("edited_attribute", "rescale")])
def test_an_edit_is_found_in_a_method_of_a_part_and_in_a_function_kept_as_an_attribute(runs, edit, function):
    first = compare(runs.record(f"by_methods+{edit}"), {"good": runs.record("by_methods")}).causes[0]
    assert first.where == "blocks.0" and f"the code of {function} has changed" in first.message, first


def test_an_autocast_inside_the_model_is_a_change_of_precision(runs):
    first = runs.verdict("inner_autocast").comparison.causes[0]
    assert (first.part, first.where) == ("precision", "head") and "dtype bfloat16, was float32" in first.message


def test_another_order_of_arithmetic_is_float_noise_from_its_module_on(runs):
    assert runs.verdict("reordered").comparison.summary.endswith("noise in the first 3 updates, from `blocks.0` on")
    assert runs.verdict("renamed").comparison.summary.startswith("bit-identical")


def test_a_cause_names_its_source_and_the_modules_show_where_the_runs_part(runs):
    comparison = runs.verdict("unscaled").comparison
    file, _, line = comparison.causes[0].source.rpartition(":")
    code = PROGRAM.read_text().splitlines()[int(line) - 1 : comparison.causes[0].last_line]
    assert file.endswith("recorded.py") and "def forward" in code[0] and any("unscaled" in each for each in code)
    states = {row.name: row.state for row in comparison.modules}
    assert list(states)[:3] == ["Model", "embed", "blocks.0"]
    wanted = {"blocks.0.attention.qkv": "identical", "blocks.0.attention": "parts", "head": "follows"}
    assert wanted.items() <= states.items()


def test_random_runs_with_no_telling_difference_get_no_guess(runs):
    verdict = runs.verdict("unseeded+fused", {"assert": ["max(probe/loss) < 0"]})
    assert verdict.status == "regressed" and [each.part for each in verdict.causes] == ["unknown"]
    assert "seed: N" in verdict.comparison.notes[0]


def test_a_history_without_records_still_guards_and_lacks_only_the_cause(runs):
    old = [judge(runs.events(name)).trace for name in TRUSTED[:3]]
    for trace in old:
        del trace.facts["record"]
    verdict = judge(runs.events("lr"), baseline=Baseline.of(old))
    assert verdict.status == "regressed" and verdict.causes[0].part == "unknown"
    assert "no trusted run has a record" in verdict.causes[0].message


def test_a_record_that_cannot_be_read_costs_only_the_cause(runs):
    old = [judge(runs.events(name)).trace for name in TRUSTED[:3]]
    old[-1].facts["record"]["modules"] = []
    verdict = judge(runs.events("lr"), baseline=Baseline.of(old))
    assert (verdict.status, verdict.causes[0].part) == ("regressed", "unknown")
    assert "could not be compared" in verdict.notices[-1]


def test_a_nan_is_traced_to_its_place_with_no_history(runs):
    forward, backward = (judge(runs.events(name)).causes[0] for name in ("nan_forward", "nan_gradient"))
    assert (forward.part, forward.where, forward.step) == ("forward", "Model", 1)
    assert (backward.part, backward.where, backward.step) == ("backward", "blocks.0.norm.bias", 12)


def test_the_last_look_finds_a_list_that_keeps_graphs(runs):
    assert runs.record("keeps_graphs")["closing"]["kept"] == {"kept": 30}
    assert runs.record("healthy+1")["closing"]["kept"] == {}


def test_a_compiled_model_is_recorded_at_its_boundary_and_says_so(runs):
    for name in ("compiled", "compiled_in_place"):
        comparison = runs.verdict(name).comparison
        assert [row.name for row in comparison.modules] == ["Model"] and "boundary" in comparison.notes[0]


def test_recording_changes_no_weight_no_random_state_and_no_graph(runs, tmp_path):
    names = ["healthy+1", "checkpointing", "compiled", "compiled_in_place"]
    subprocess.run([sys.executable, PROGRAM, ",".join(names)], check=True, cwd=tmp_path)
    for place, name in enumerate(names):
        watched, bare = (
            json.loads((each / "outcome").read_text()) for each in (runs.folders[name], tmp_path / str(place))
        )
        assert watched == bare and (bare["graphs"], bare["breaks"]) == (int("compiled" in name), 0)


def test_a_record_of_a_thousand_modules_is_under_a_megabyte(runs):
    record = runs.record("large")
    assert len(record["modules"]) > 1000 and len(json.dumps(record, separators=(",", ":"))) < 10**6
    assert len(compare(record, {"itself": record}).modules) > 1000


def test_losses_of_random_runs_that_agree_by_chance_do_not_make_them_repeatable(runs):
    first, second, now = (runs.record(f"unseeded+{number}") for number in (1, 2, 3))
    for ours, theirs in zip(first["updates"][0]["timeline"], second["updates"][0]["timeline"], strict=True):
        ours.update({key: theirs[key] for key in ("loss", "norm") if key in ours})
    assert compare(now, {"first": first, "second": second}).causes == []


def test_a_script_with_no_optimizer_gets_causes_from_its_first_pass_and_no_guess_beyond(runs):
    trusted = {"good": runs.record("by_hand")}
    first = compare(runs.record("by_hand+unscaled"), trusted).causes[0]
    assert (first.part, first.where) == ("forward", "blocks.0.attention")
    unseen = compare(runs.record("by_hand+lr"), trusted)
    assert unseen.causes == [] and "no optimizer stepped" in unseen.notes[0]


def test_passes_before_the_optimizer_is_built_do_not_replace_its_updates(runs):
    comparison = compare(runs.record("calibrated+lr"), {"good": runs.record("calibrated")})
    assert (comparison.updates, comparison.notes) == (3, []) and comparison.causes
