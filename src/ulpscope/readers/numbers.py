"""Numbers as text: their values, and how much of each the printing lost."""

import contextlib
import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from ulpscope.analysis.measures import pieces
from ulpscope.analysis.sides import Doubles, Side
from ulpscope.arithmetic.formats import BF16, FP16, FP32, Format, round_to, ulp
from ulpscope.errors import InputError
from ulpscope.readers.limits import quoted

_UNSIGNED = (
    r"(?:(?:[0-9]{1,400}(?:\.[0-9]{0,400})?|\.[0-9]{1,400})(?:e[-+]?[0-9]{1,3})?|nan|inf(?:inity)?)"
)
REAL = re.compile(rf"[-+]?{_UNSIGNED}", re.IGNORECASE | re.ASCII)
WHOLE = re.compile(r"[-+]?[0-9]{1,20}")
_COMPLEX = re.compile(rf"\(?(?:([-+]?{_UNSIGNED})(?=[-+]))?([-+]?{_UNSIGNED})j\)?", REAL.flags)
# `is_number` for Arrow, whose patterns can't look ahead or repeat a part over 1,000 times.
_PART = r"((\d+\.?\d*|\.\d+)(e[-+]?\d{1,3})?|nan|inf|infinity)"
NUMBER_PATTERN = rf"(?i)^([-+]?{_PART}|true|false|\(?([-+]?{_PART}[-+]|[-+]?){_PART}j\)?)$"
_TRUTHS = {"true": "1", "false": "0"}
_FORMATS = {"float32": FP32, "complex64": FP32, "float16": FP16, "bfloat16": BF16}
_KNOWN_DTYPES = (*_FORMATS, "float64", "complex128", "float8_e4m3fn", "float8_e5m2")
_FLOAT32_DIGITS = 8  # with fewer, lying next to a float32 proves nothing
_FLOAT64_DIGITS = 16
_POWERS = np.arange(-325, 310)  # of ten, that a float64's leading digit can have
_SAMPLE_SIZE = 1024


def is_number(token: str) -> bool:
    return bool(REAL.fullmatch(token) or token.lower() in _TRUTHS or _COMPLEX.fullmatch(token))


def some_of(tokens: pa.StringArray) -> list[str]:
    """All of a few tokens, or a fixed sample of many."""
    if len(tokens) > _SAMPLE_SIZE:
        tokens = tokens.take(np.random.default_rng(0).integers(len(tokens), size=_SAMPLE_SIZE))
    return list(tokens.to_pylist())


def parse_numbers(
    tokens: Sequence[str | bytes] | pa.StringArray,
    shape: tuple[int, ...],
    dtype: str | None = None,
    values: pa.Array | None = None,
) -> Side:
    """`tokens` must pass `is_number`. `dtype` is the one that the text names, if any.

    `values` are the tokens' values, if the caller already has them.
    """
    text = tokens if isinstance(tokens, pa.Array) else pa.array(tokens, pa.string())
    dtype = dtype if dtype in _KNOWN_DTYPES else None
    is_complex = False
    if values is None:
        text = pc.ascii_lower(text)
        for word, digit in _TRUTHS.items():
            text = pc.replace_substring(text, word, digit)
        if is_complex := bool(pc.match_substring(text, "j").true_count):
            text = pa.array([part for token in text.to_pylist() for part in _parts(token)])
            shape = (*shape, 2)
        values = text.cast(pa.float64()) if is_complex else values_of(text)
    numbers = values.to_numpy()
    if numbers.dtype.kind == "i":
        return Side(numbers.reshape(shape), "int64", form="text")
    if (infinite := np.isinf(numbers)).any():
        spelled = text.filter(infinite)
        for token in spelled.filter(pc.match_substring_regex(spelled, "[0-9]"))[:1].to_pylist():
            raise InputError(f"{quoted(token)} is too large for float64")

    # One writer made all the tokens, so a sample shows its format. The longest shows it best.
    longest = text[pc.binary_length(text).to_numpy().argmax()].as_py()
    digits = _Digits.of([longest, *some_of(text)])
    if dtype is None and digits.spell_float32():
        dtype = "float32"
    half_steps = digits.half_steps(len(numbers))
    numbers, print_error = numbers.copy() if dtype in _FORMATS else numbers, np.zeros(len(numbers))
    for piece in pieces(len(numbers)) if half_steps.any() or dtype in _FORMATS else ():
        print_error[piece] = half_steps.take(_leading_powers(numbers[piece]))
        if dtype in _FORMATS:
            _recover(numbers[piece], print_error[piece], _FORMATS[dtype])
    if is_complex:
        dtype = "complex64" if dtype in ("float32", "complex64") else "complex128"
    elif dtype is None or dtype.startswith("complex"):
        dtype = "unknown"
    errors = print_error.reshape(shape) if print_error.any() else None
    return Side(numbers.reshape(shape), dtype, errors, form="text")


def values_of(text: pa.StringArray) -> pa.Array:
    """As int64 if all are whole and fit, or else as float64. Raises `ArrowInvalid` on others."""
    if all(map(WHOLE.fullmatch, some := some_of(text))):
        with contextlib.suppress(pa.ArrowInvalid):
            has_plus = any("+" in each for each in some)  # which Arrow takes only before a float
            return (pc.ascii_ltrim(text, "+") if has_plus else text).cast(pa.int64())
    return text.cast(pa.float64())


def _parts(token: str) -> tuple[str, str]:
    found = _COMPLEX.fullmatch(token)
    if "j" in token and not found:
        raise InputError(f"{quoted(token)} is not a number")
    return (found[1] or "0", found[2]) if found else (token, "0")


@dataclass(frozen=True)
class _Digits:
    """For some finite numbers: the digits after the point, significant digits and exponent."""

    values: Doubles
    fraction: Doubles
    significant: Doubles
    exponent: Doubles

    @classmethod
    def of(cls, tokens: Sequence[str]) -> "_Digits":
        def count(token: str) -> tuple[float, int, int, float]:
            mantissa, _, exponent = token.lstrip("+-").partition("e")
            whole, _, fraction = mantissa.partition(".")
            significant = len((whole + fraction).lstrip("0"))
            return float(token), len(fraction), significant, float(exponent or 0)

        finite = [count(token) for token in map(str.lower, tokens) if "n" not in token]
        return cls(*np.array(finite or [count("0")]).T)

    def spell_float32(self) -> bool:
        """Whether every number is a float32, written with enough digits to tell."""
        nearest = round_to(self.values, FP32)
        half_steps = 10.0 ** np.minimum(self.exponent - self.fraction, 300) / 2
        is_rounded = np.abs(nearest - self.values) <= 1.01 * half_steps
        # A large number's shortest digits may be padded with zeros, as in 123456790.0.
        is_shortest = nearest.astype(np.float32).astype(str).astype(np.float64) == self.values
        return self.significant.max() >= _FLOAT32_DIGITS and bool((is_rounded | is_shortest).all())

    def half_steps(self, count: int) -> Doubles:
        """For each power of a leading digit: half the step of the last digit. Zero if exact.

        A format fixes either the decimals or the significant digits, though it may drop trailing
        zeros. The most that any of the `count` numbers shows of each bounds both kinds.
        """
        plain = self.fraction.max() <= 1 and not self.exponent.any()
        whole = plain and (self.values % 1 == 0).all()
        typed = count < 16 and self.fraction.max() < 3  # such as 0.5, 0.25 and 1e-3
        if whole or typed or self.significant.max() >= _FLOAT64_DIGITS:
            return np.zeros(len(_POWERS))
        finest = (self.exponent - self.fraction).min()
        last = np.maximum(finest, _POWERS + 1 - self.significant.max())
        return np.append(10.0 ** np.minimum(last[:-1], 300) / 2, 0.0)


@np.errstate(divide="ignore")
def _leading_powers(values: Doubles) -> NDArray[np.int16]:
    """Indices into `_POWERS`. NaN and infinity get the last."""
    powers = np.log10(np.abs(values))
    powers -= _POWERS[0] - 1e-13  # so that 1e-5 is not taken for a hair less
    return np.asarray(np.fmin(np.maximum(powers, 0), len(_POWERS) - 1), np.int16)


@np.errstate(over="ignore", invalid="ignore")
def _recover(values: Doubles, print_error: Doubles, format: Format) -> None:
    """Where the digits are fine enough to single out a number of `format`, puts it in place."""
    nearest = values.astype(np.float32) if format is FP32 else round_to(values, format)
    spacing = ulp(values, format)
    snaps = np.isfinite(nearest) & (print_error <= 8 * spacing)
    is_unsure = ~snaps | (2 * print_error > spacing)
    np.add(print_error, np.abs(nearest - values), out=print_error, where=snaps)
    print_error *= is_unsure
    np.copyto(values, nearest, where=snaps)
