import re
import subprocess

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from farm.suite.document import SuiteError
from farm.suite.matrix import fill
from farm.suite.template import PLACEHOLDER, literal, render_command, render_text

VALUES = ["plain", "", "two words", "it's", '"; touch hit; "', "$(touch hit)`touch hit`", "a\nb", "*", "\\", "${{ v }}"]
FORMS = [
    "printf '<%s>' ${{ v }}",
    'printf %s "<${{ v }}>"',
    "printf %s '<${{ v }}>'",
    "printf %s $'<${{ v }}>'",
    'printf %s "$(printf "<%s>" ${{ v }})"',
    "# it's a comment ${{ v }}\nprintf '<%s>' $UNSET${{ v }}",
    "tr -d '\\000' <<END\n<${{ v }}>\nEND",
    "cat <<'END'\n<${{ v }}>\nEND",
    "cat >/dev/null <<END\nit's\nEND\nprintf '<%s>' ${{ v }}",
]


@pytest.mark.parametrize("form", FORMS)
def test_a_value_stays_one_piece_of_text(form, tmp_path):
    for value in VALUES:
        script, variables = render_command(form, {"v": value})
        done = subprocess.run(
            ["bash", "-c", script], env={"PATH": "/usr/bin:/bin", **variables}, capture_output=True, text=True
        )
        assert done.stdout.removesuffix("\n") == f"<{value}>"
    assert not (tmp_path / "hit").exists()


def test_literal_text_comes_back():
    assert render_text(literal("echo ${{ job.dir }}"), {}) == "echo ${{ job.dir }}"


SEEDED = settings(derandomize=True, deadline=None, max_examples=100, database=None)
SYNTAX = [*"'\"`$\\(){}# \n;<", "${{", "}}", "${{ v }}", "${{v}}", "<<END", "<<'END'", "END\n", "$'", "$(", "x"]
TEXTS = st.lists(st.sampled_from(SYNTAX), max_size=14).map("".join)


@SEEDED
@given(TEXTS)
def test_any_text_survives_being_escaped_and_rendered(text):
    assert render_text(literal(text), {}) == text


@SEEDED
@given(TEXTS, TEXTS)
def test_any_command_is_refused_or_rendered_with_the_rest_of_its_text_intact(command, value):
    try:
        fill(command, {"v": value}, ("run",))
    except SuiteError as error:
        assert "not closed" in error.message or "unknown name" in error.message
        return
    script, variables = render_command(command, {"v": value})
    assert set(variables.values()) <= {value}
    assert all(name in script for name in variables)
    assert re.fullmatch(".*".join(map(re.escape, PLACEHOLDER.split(command)[::2])), script, re.DOTALL)


@pytest.mark.timeout(60)
def test_a_very_long_command_is_rendered():
    command = "echo " + "x" * 20_000 + " ${{" + " " * 20_000 + "${{ v }}"
    assert render_command(command, {"v": "1"})[0] == command.replace("${{ v }}", "1")
