import io
import sys

import pytest

from ulpscope.cli.console import survive_any_encoding


@pytest.mark.parametrize(
    ("encoding", "wanted"),
    [("cp1251", "1x1 -> 2^24, 2^-16, да \\u7d50"), ("utf-8", "1×1 → 2²⁴, 2⁻¹⁶, да 結")],
)
def test_what_a_console_lacks_is_spelled_in_ascii(monkeypatch, encoding, wanted):
    console = io.TextIOWrapper(io.BytesIO(), encoding, write_through=True)
    monkeypatch.setattr(sys, "stdout", console)
    survive_any_encoding()
    print("1×1 → 2²⁴, 2⁻¹⁶, да 結", end="")
    assert console.buffer.getvalue().decode(encoding) == wanted
