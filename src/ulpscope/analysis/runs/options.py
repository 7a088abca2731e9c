"""The keyword inputs that are plain numbers or text, in a form that is safe to share."""

import hashlib
import re
from collections.abc import Mapping

_NUMBER = re.compile(r"True|False|(np\.float64\()?-?(inf|nan|\d[\d.e+-]*)\)?")


def options_of(kwargs: Mapping[str, object]) -> dict[str, str]:
    plain = {name: x for name, x in kwargs.items() if isinstance(x, int | float | str)}
    return {name: without_text(repr(value)) for name, value in plain.items()}


def without_text(printed: str) -> str:
    """A value's `repr` if it is a number. Otherwise a hash, which shows only that texts differ."""
    if _NUMBER.fullmatch(printed):
        return printed
    digest = hashlib.sha256(printed.encode(errors="replace")).hexdigest()
    return f"a text with the hash {digest[:8]}"
