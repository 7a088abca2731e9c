"""Figures as a reader should see them. Everything here returns plain text."""

import math
import re
from collections.abc import Iterable


def number(value: float, digits: int = 2) -> str:
    """`digits` significant digits, as in 0, 1.1e-3, 0.61, 53, 1,200 and 4.2e7."""
    if value == 0:
        return "0"
    if not math.isfinite(value):
        return "NaN" if math.isnan(value) else f"{value}"
    mantissa, exponent = f"{value:.{digits - 1}e}".split("e")
    power = int(exponent)
    if not -2 <= power < 6:
        return f"{mantissa}e{power}"
    return f"{float(f'{mantissa}e{power}'):,.{max(digits - 1 - power, 0)}f}"


def correct_digits(error: float) -> int:
    """The digits that a relative error leaves right, or the decimal places that an absolute does.

    It goes by the error as `number` writes it, so one figure never has two counts: 1.1e-4 to
    1.0e-3 all leave 3. An error of zero leaves every digit right, and has no count.
    """
    return max(0, -math.ceil(math.log10(float(f"{error:.1e}")) - 1e-9)) if error < 1 else 0


def right_to(error: float, *, relative: bool = True) -> str:
    """An error in words that follow "is": "right to about 3 digits", or "exact"."""
    return _in_digits(error, relative, "exact", "right to about", "off by")


def agree_to(gap: float, *, relative: bool = True) -> str:
    """A gap in words that follow "the two": "agree to about 3 digits", or "agree exactly"."""
    return _in_digits(gap, relative, "agree exactly", "agree to about", "differ by")


def _in_digits(size: float, relative: bool, none: str, small: str, large: str) -> str:
    if size == 0:
        return none
    if not math.isfinite(size):
        return f"{large} an infinity or a NaN"
    if digits := correct_digits(size):
        return f"{small} {counted(digits, 'digit' if relative else 'decimal place')}"
    return f"{large} {number(100 * size) + '%' if relative else number(size)}"


def counted(count: int, noun: str, plural: str | None = None) -> str:
    """As in "1 trial" and "6,000 trials"."""
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"


def percent(share: float) -> str:
    """A share of 1. Only none is 0%, and only all is 100%."""
    if 0 < share < 0.001:
        return "under 0.1%"
    if 0.999 < share < 1:
        return "over 99.9%"
    return f"{share:.0%}" if share in (0, 1) or 0.1 <= share <= 0.99 else f"{share:.1%}"


def times(ratio: float) -> str:
    return f"{number(ratio)}×"


def duration(seconds: float) -> str:
    for unit, size in (("s", 1.0), ("ms", 1e-3)):
        if seconds >= size:
            return f"{number(seconds / size, 3)} {unit}"
    return f"{number(seconds * 1e6, 3)} µs"


def listed(words: list[str]) -> str:
    """As in "a, b and c"."""
    return " and ".join(filter(None, (", ".join(words[:-1]), *words[-1:])))


def quoted_names(names: Iterable[str], most: int = 8) -> str:
    """The first few, as in "'a', 'b' and 3 more"."""
    unique = [repr(str(name[:200])) for name in dict.fromkeys(names)]
    more = f" and {len(unique) - most:,} more" if len(unique) > most else ""
    return ", ".join(unique[:most]) + more


def listed_layers(names: Iterable[str]) -> str:
    """The first few names of modules. The model's own is ""."""
    return re.sub(r"(^|, )''", r"\1the model itself", quoted_names(names, 4))
