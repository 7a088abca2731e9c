"""One number in FP32, TF32, FP16 and BF16: its bits, what each format loses, its neighbours."""

import math
from fractions import Fraction
from typing import cast

import numpy as np
import pandas as pd

from ulpscope.arithmetic.formats import (
    BF16,
    FORMATS,
    FP8_FORMATS,
    FP32,
    TF32,
    Format,
    Rounding,
    round_to,
    ulp,
)
from ulpscope.arithmetic.reference import exponent_of
from ulpscope.lab import Result, measured_on_cpu, standalone_script
from ulpscope.lab.rulers import ruler
from ulpscope.lab.typed_numbers import read_number, shortest, typed_pattern
from ulpscope.scenarios.mantissa.parameters import ALL_FORMATS, Params
from ulpscope.text import number, right_to

ROLES = ("Sign", "Exponent", "Fraction", "Lost")
_FIRST_FRACTION_COLUMN = 1 + FP32.exponent_bits
_OTHER_FORMATS = {
    "fp16": "**FP16** is a dtype with TF32's digits but a shorter exponent, so it ends at 65,504.",
    "bf16": "**BF16** is a dtype with float32's range, but only 2 or 3 digits.",
    **dict.fromkeys(
        FP8_FORMATS,
        "**FP8** keeps about one digit. Its two kinds are named by their exponent and mantissa "
        "bits: E4M3 ends at 448 and has no infinity, and E5M2 reaches 57,344.",
    ),
}


def float32_pattern(text: str) -> int:
    """The bits of the float32 that PyTorch makes of the typed number. NaNs keep their payload."""
    pattern = typed_pattern(text)
    if pattern is not None:
        return pattern
    return int(round_to(float(read_number("number", text)), FP32).view(np.uint32))


def fields_of(value: float, format: Format) -> tuple[str, str, str]:
    """The sign, exponent and fraction bits of a number that `format` holds."""
    size, implied_one = abs(value), 1 << format.fraction_bits
    if not math.isfinite(value):
        exponent = 2**format.exponent_bits - 1
        fraction = implied_one // 2 * math.isnan(value) if format.has_infinity else implied_one - 1
    else:
        is_normal, fraction = divmod(int(size / ulp(size, format)), implied_one)
        exponent = exponent_of(size, format) + format.bias if is_normal else 0
    sign = "1" if math.copysign(1, value) < 0 else "0"
    return sign, f"{exponent:0{format.exponent_bits}b}", f"{fraction:0{format.fraction_bits}b}"


def run(params: Params) -> Result:
    typed = read_number("number", params.number)
    single = float(round_to(float(typed), FP32))
    rounding = cast(Rounding, params.rounding)
    stored = {each: float(round_to(single, each, rounding)) for each in ALL_FORMATS.values()}
    errors = {each: _error(value, typed) for each, value in stored.items()}
    chosen = ALL_FORMATS[params.format]
    is_fp8 = chosen.name in FP8_FORMATS
    drawn = {
        each: stored[each]
        for each in ((FP32, BF16, *FP8_FORMATS.values()) if is_fp8 else FORMATS.values())
    }
    summary = pd.DataFrame(
        [
            (
                each.label,
                value,
                written(value),
                errors[each],
                _accuracy(errors[each], typed),
                *_neighbours(single, each),
                _fate(float(typed), value, each),
            )
            for each, value in drawn.items()
        ],
        columns=["format", "stored", "text", "error", "accuracy", "below", "above", "fate"],
    )
    return Result(
        _finding(typed, stored, errors, chosen),
        measured_on_cpu(),
        metrics={
            **{f"stored_{each.name}": _if_finite(value) for each, value in stored.items()},
            **{f"error_{each.name}": error for each, error in errors.items()},
        },
        tables={
            "formats": summary,
            "bits": _bits(float32_pattern(params.number), single, drawn),
            **_ruler(typed, stored[chosen], chosen),
        },
        explanation=_explanation(single, chosen),
    )


def written(value: float) -> str:
    """Nine digits tell any two float32 numbers apart. Short exact values are given in full."""
    if math.isfinite(value) and value:
        digits = 12 if Fraction(f"{value:.12g}") == value else 9
        return f"{value:.{digits}g}".replace("e+", "e").replace("e-0", "e-")
    return shortest(np.float64(value))


def _if_finite(value: float) -> float | None:
    return value if math.isfinite(value) else None


def _error(stored: float, typed: Fraction | float) -> float | None:
    if math.isfinite(stored) and math.isfinite(typed):
        return float(Fraction(stored) - Fraction(typed))
    return None


def _accuracy(error: float | None, typed: Fraction | float) -> str:
    if error is None:
        return ""
    return right_to(abs(error / typed) if error else 0)


def _fate(typed: float, value: float, format: Format) -> str:
    """What befell a number at either end of the format's range, if anything."""
    if not (math.isfinite(typed) and typed):
        return ""
    if not math.isfinite(value) or abs(typed) >= format.largest + ulp(format.largest, format):
        return "overflow"
    if not value:
        return "underflow"
    return "subnormal" if abs(value) < 2.0**format.min_exponent else ""


def _finding(
    typed: Fraction | float,
    stored: dict[Format, float],
    errors: dict[Format, float | None],
    chosen: Format,
) -> str:
    value, error, label = stored[chosen], errors[chosen], chosen.label
    fate = _fate(float(typed), value, chosen)
    if not math.isfinite(typed) and not chosen.has_infinity:
        return f"{label} has no infinity, and one NaN: all its exponent and fraction bits are ones."
    if not math.isfinite(typed):
        what, rest = ("NaN", "is not zero") if math.isnan(typed) else ("Infinity", "is zero")
        return (
            f"{what} is a reserved pattern in {label}: the exponent is all ones, and the "
            f"fraction {rest}."
        )
    if error is None or fate == "overflow":
        largest = number(chosen.largest, 5).removesuffix(".00")
        finding = (
            f"This number is too large for {label}, which ends at {largest}, so it overflows to "
            f"{written(value)}."
        )
        if math.isnan(value):
            finding += f" Some casts, such as PyTorch 2.13's, stop at ±{largest} instead."
        return finding
    subnormal = ""
    if fate == "subnormal":
        subnormal = " It is subnormal there: so small that fewer bits are left for its digits."
    if not error:
        return (
            f"{label} holds {written(value)} exactly: it needs no more bits than that.{subnormal}"
        )
    if not value:
        return (
            f"This number is too small for {label}, whose least step above zero is "
            f"{number(float(ulp(0, chosen)))}, so it underflows to {written(value)}."
        )
    opening = f"it stores your number as {written(value)}, which is {_accuracy(error, typed)}"
    if subnormal:
        return f"{label} {opening.removeprefix('it ')}.{subnormal}"
    if chosen is FP32:
        return f"float32 drops none of its 23 bits of digits, but even they run out: {opening}."
    if errors[FP32] == error:
        return f"{label} loses nothing more than float32 does: {opening}."
    return (
        f"{label} keeps only {chosen.fraction_bits} of the 23 bits that hold a float32's digits. "
        f"So {opening}."
    )


def _explanation(single: float, chosen: Format) -> tuple[str, ...]:
    example = ""
    if math.isfinite(single) and single:
        power = exponent_of(single, FP32)
        example = f" Yours is {single / 2.0**power:.9g} × 2^{power}."
    paragraphs = [
        "**A float is scientific notation,** like 6.02 × 10²³, but in binary. The *mantissa* holds "
        f"its digits, and the *exponent* its size.{example} Ten bits are worth three decimal "
        "digits, so TF32 usually gets about 3 right, and float32 about 7.",
        "**Short numbers multiply faster,** so NVIDIA's GPUs since 2020 can round inputs as they "
        "read them. Your tensors still say float32. PyTorch allows it in convolutions by default, "
        "and in matmuls if you ask.",
    ]
    if chosen is TF32 and abs(round_to(single, TF32, "even")) < abs(round_to(single, TF32, "away")):
        paragraphs.append(
            "**This number is exactly halfway** between two of TF32's. On an H100, most routines "
            "pick the one whose last bit is 0, and some the one further from zero."
        )
    if chosen.name in _OTHER_FORMATS:
        paragraphs.append(_OTHER_FORMATS[chosen.name])
    if 0 < abs(single) < 2.0**chosen.min_exponent:
        paragraphs.append(
            f"Below {number(2.0**chosen.min_exponent)}, {chosen.label}'s exponent can go no lower. "
            "Such *subnormal* numbers start their mantissa with zeros instead, which leaves fewer "
            "bits for digits. With none left, the number *underflows* to zero."
        )
    return tuple(paragraphs)


def _bits(pattern: int, single: float, stored: dict[Format, float]) -> pd.DataFrame:
    """Every format's bits, in the columns of FP32's, and after them the bits that it lost."""
    rows = []
    for format, value in stored.items():
        sign, exponent, fraction = fields_of(value, format)
        if format is FP32:
            fraction = f"{pattern:032b}"[_FIRST_FRACTION_COLUMN:]
        lost = _lost_bits(single, format) if math.isfinite(value) else ""
        starts = (
            0,
            _FIRST_FRACTION_COLUMN - len(exponent),
            _FIRST_FRACTION_COLUMN,
            _FIRST_FRACTION_COLUMN + len(fraction),
        )
        for role, start, digits in zip(
            ROLES, starts, (sign, exponent, fraction, lost), strict=True
        ):
            rows += [(format.label, column, role, int(d)) for column, d in enumerate(digits, start)]
    return pd.DataFrame(rows, columns=["format", "column", "role", "bit"])


def _lost_bits(single: float, format: Format) -> str:
    """The float32's bits below the format's last place. Far below it, only its own are given."""
    if not single or abs(single) >= format.largest + ulp(format.largest, format):
        return ""
    last_place, finest = float(ulp(single, format)), float(ulp(single))
    own = max(FP32.fraction_bits, int(abs(single) / finest).bit_length())  # with any leading 1
    count = min(round(math.log2(last_place / finest)), own)
    return f"{int(abs(single) % last_place / finest):0{count}b}" if count else ""


def _neighbours(single: float, format: Format) -> tuple[float, float]:
    """The format's nearest numbers strictly below and above. NaN stands for none."""
    if not math.isfinite(single):
        return math.nan, math.nan
    # Below a power of two the gap halves, so step by half gaps.
    nearby = round_to(single + np.arange(-3, 4) * ulp(single, format) / 2, format).tolist()
    nearby += [-format.largest, format.largest]
    if format.has_infinity:
        nearby += [-math.inf, math.inf]
    return (
        max((x for x in nearby if x < single), default=math.nan),
        min((x for x in nearby if x > single), default=math.nan),
    )


def _ruler(typed: Fraction | float, value: float, format: Format) -> dict[str, pd.DataFrame]:
    """A number past the format's range has no place on its ruler."""
    if not (math.isfinite(typed) and math.isfinite(value)):
        return {}
    return {"ruler": ruler(Fraction(typed), value, _neighbours(value, format), digits=9)}


def script(params: Params) -> str:
    formats = "".join(f"\n            {each!r}," for each in ALL_FORMATS.values())
    body = f"""
        x = np.uint32({float32_pattern(params.number):#010x}).view(np.float32)
        for each in ({formats}
        ):
            stored = round_to(x, each, params.rounding)
            report(**{{f"stored_{{each.name}}" if np.isfinite(stored) else each.name: stored}})
    """
    return standalone_script("One number in six formats.", params, body, globals(), needs_gpu=False)
