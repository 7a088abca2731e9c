"""Numbers as text: their values, and how much of each the printing lost."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ulpscope.analysis.compare.sides import Doubles, Side
from ulpscope.arithmetic.formats import BF16, FP16, FP32, Format, round_to, ulp
from ulpscope.errors import InputError
from ulpscope.readers.limits import quoted

_UNSIGNED = (
    r"(?:(?:[0-9]{1,400}(?:\.[0-9]{0,400})?|\.[0-9]{1,400})(?:e[-+]?[0-9]{1,3})?|nan|inf(?:inity)?)"
)
REAL = re.compile(rf"[-+]?{_UNSIGNED}", re.IGNORECASE | re.ASCII)
WHOLE = re.compile(r"[-+]?[0-9]{1,20}")
_COMPLEX = re.compile(rf"\(?(?:([-+]?{_UNSIGNED})(?=[-+]))?([-+]?{_UNSIGNED})j\)?", REAL.flags)
_TRUTHS = {"true": "1", "false": "0"}
_FORMATS = {"float32": FP32, "complex64": FP32, "float16": FP16, "bfloat16": BF16}
_KNOWN_DTYPES = (*_FORMATS, "float64", "complex128", "float8_e4m3fn", "float8_e5m2")
_FLOAT32_DIGITS = 8  # with fewer, lying next to a float32 proves nothing
_FLOAT64_DIGITS = 16


def is_number(token: str) -> bool:
    return bool(REAL.fullmatch(token) or token.lower() in _TRUTHS or _COMPLEX.fullmatch(token))


def parse_numbers(tokens: Sequence[str], shape: tuple[int, ...], dtype: str | None = None) -> Side:
    """`tokens` must pass `is_number`. `dtype` is the one that the text names, if any."""
    tokens = [_TRUTHS.get(token, token) for token in map(str.lower, tokens)]
    dtype = dtype if dtype in _KNOWN_DTYPES else None
    if all(map(WHOLE.fullmatch, tokens)):
        whole = [int(token) for token in tokens]
        if all(-(2**63) <= each < 2**63 for each in whole):
            return Side(np.array(whole, np.int64).reshape(shape), "int64", form="text")
    is_complex = any("j" in token for token in tokens)
    if is_complex:
        tokens, shape = [part for token in tokens for part in _parts(token)], (*shape, 2)
    values = np.array([float(token) for token in tokens])
    for index in np.flatnonzero(np.isinf(values)):
        if "inf" not in tokens[index]:
            raise InputError(f"{quoted(tokens[index])} is too large for float64")

    digits = _Digits.of(tokens)
    if dtype is None and digits.spell_float32(values):
        dtype = "float32"
    print_error = digits.steps(values) / 2
    if dtype in _FORMATS:
        values, print_error = _recover(values, print_error, _FORMATS[dtype])
    if is_complex:
        dtype = "complex64" if dtype in ("float32", "complex64") else "complex128"
    elif dtype is None or dtype.startswith("complex"):
        dtype = "unknown"
    errors = print_error.reshape(shape) if print_error.any() else None
    return Side(values.reshape(shape), dtype, errors, form="text")


def _parts(token: str) -> tuple[str, str]:
    found = _COMPLEX.fullmatch(token)
    return (found[1] or "0", found[2]) if found else (token, "0")


@dataclass(frozen=True)
class _Digits:
    """For each number: the digits after its point, its significant digits and its exponent."""

    fraction: Doubles
    significant: Doubles
    exponent: Doubles

    @classmethod
    def of(cls, tokens: Sequence[str]) -> "_Digits":
        def count(token: str) -> tuple[int, int, int]:
            if "n" in token:  # nan or inf
                return 0, 0, 0
            mantissa, _, exponent = token.lstrip("+-").partition("e")
            whole, _, fraction = mantissa.partition(".")
            return len(fraction), len((whole + fraction).lstrip("0")), int(exponent or 0)

        return cls(*np.fromiter(map(count, tokens), (np.float64, 3), len(tokens)).T)

    def spell_float32(self, values: Doubles) -> bool:
        """Whether every number is a float32, written with enough digits to tell."""
        finite = np.isfinite(values)
        half_steps = 10.0 ** np.minimum(self.exponent - self.fraction, 300)[finite] / 2
        moved = np.abs(round_to(values[finite], FP32) - values[finite])
        return self.significant.max() >= _FLOAT32_DIGITS and bool(
            (moved <= 1.01 * half_steps).all()
        )

    def steps(self, values: Doubles) -> Doubles:
        """The step of each number's last digit, had trailing zeros been kept. Zero if exact.

        A format fixes either the decimals or the significant digits. The most that any number
        shows of each bounds both kinds.
        """
        finite = np.isfinite(values)
        plain = self.fraction.max() <= 1 and not self.exponent.any()
        whole = plain and (values[finite] % 1 == 0).all()
        typed = len(values) < 16 and self.fraction.max() < 3  # such as 0.5, 0.25 and 1e-3
        if whole or typed or self.significant.max() >= _FLOAT64_DIGITS:
            return np.zeros(len(values))
        last = self.exponent - self.fraction
        padded = np.where(self.significant > 0, last + self.significant, -np.inf)
        powers = np.maximum(last[finite].min(), padded - self.significant.max())
        return np.where(finite, 10.0 ** np.minimum(powers, 300), 0.0)


def _recover(values: Doubles, print_error: Doubles, format: Format) -> tuple[Doubles, Doubles]:
    """Where the digits are fine enough to single out a number of `format`, that number."""
    nearest, spacing = round_to(values, format).astype(np.float64), ulp(values, format)
    snaps = np.isfinite(nearest) & (print_error <= 8 * spacing)
    moved = np.abs(np.subtract(nearest, values, out=np.zeros_like(values), where=snaps))
    certain = snaps & (2 * print_error <= spacing)
    return np.where(snaps, nearest, values), np.where(certain, 0.0, print_error + moved)
