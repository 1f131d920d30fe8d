from pathlib import Path

import pytest

from farm.events.probe import Parameters
from farm.suite.checks import parse_checks
from farm.util.errors import InputError
from tests.helpers.judging import findings, judge


def test_allow_turns_off_one_rule_and_leaves_the_others():
    event = Parameters(update=10, learning_updates=10, settled_for=9, no_gradient=["a"], no_optimizer=["b"])

    def codes(allow):
        return [each.code for each in findings(judge([event], {"weights": {"allow": allow}}), "weights")]

    assert codes([]) == ["no-gradient"]
    assert codes("no-gradient") == ["not-in-optimizer"]
    assert codes(["no-gradient", "not-in-optimizer"]) == []


@pytest.mark.parametrize(("code", "hint"), [("no_gradient", "did you mean 'no-gradient'"), ("x", "the codes are ")])
def test_an_unknown_code_is_refused(code, hint):
    with pytest.raises(InputError, match=f"unknown code '{code}'; {hint}"):
        parse_checks(f"{{weights: {{allow: [{code}]}}}}", Path())
