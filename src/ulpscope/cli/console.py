"""Output that survives a console with few characters, such as Windows' cp1251."""

import codecs
import io
import re
import sys
import unicodedata

_SIGNS = {"×": "x", "−": "-", "→": "->", "…": "...", "÷": "/", "‖": "||", "µ": "u", "·": "."}
_SIGNS |= {"“": '"', "”": '"', "≈": "~", "≤": "<=", "≥": ">=", "±": "+/-"}
_POWER = re.compile("[⁻⁰¹²³⁴-⁹]+")


def survive_any_encoding() -> None:
    codecs.register_error("ulpscope-ascii", _spell_in_ascii)
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="ulpscope-ascii")


def _spell_in_ascii(error: UnicodeError) -> tuple[str, int]:
    assert isinstance(error, UnicodeEncodeError)
    text = error.object[error.start : error.end]
    text = _POWER.sub(lambda power: "^" + unicodedata.normalize("NFKC", power[0]), text)
    spelled = text.translate(str.maketrans(_SIGNS))
    return spelled.encode("ascii", "backslashreplace").decode(), error.end
