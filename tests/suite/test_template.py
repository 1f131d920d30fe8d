import subprocess

import pytest

from farm.suite.template import literal, render_command, render_text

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
