import pytest

from farm.util.excerpts import lines_around, printable
from farm.util.text import decode_text, strip_terminal_codes, text_decoder

TEXT = "step 1 loss 2.5 ━ é\nstep 2 loss nan\n"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
def test_a_byte_order_mark_names_the_encoding_of_a_file_a_stream_and_a_quoted_line(encoding, tmp_path):
    data = ("\ufeff" + TEXT).encode(encoding)
    decode = text_decoder()
    assert decode_text(data) == "".join(decode(bytes([byte])) for byte in data) == TEXT
    (tmp_path / "train.log").write_bytes(data)
    assert lines_around(tmp_path / "train.log", 2) == TEXT.splitlines()


@pytest.mark.parametrize(
    "code",
    [
        "\x1b[0m",
        "\x1b[38;2;255;0;0m",
        "\x1b[38:5:196m",
        "\x1b[?25l",
        "\x1b[2 q",
        "\x9b1m",
        "\x1b(B\x1b[m",
        "\x1b[m\x0f",
        "\x1b7",
        "\x1b=",
        "\x1b#8",
        "\x1b]0;step 9 loss 9\x07",
        "\x1b]8;;https://example.com\x1b\\",
        "\x1bP1$r0m\x1b\\",
        "\x1b_bk;t=1700000000000\x07",
    ],
)
def test_terminal_codes_are_stripped(code):
    assert strip_terminal_codes(f"{code}loss{code} 1.{code}5{code}") == "loss 1.5"


def test_a_code_that_never_ends_hides_nothing():
    assert printable("\x1b]loss 1\nloss 2\x07\x1b") == "loss 1\nloss 2\ufffd"
