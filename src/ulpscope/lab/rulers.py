"""One rounding up close: the number that was wanted, among the nearest that a format can hold."""

import math
from collections.abc import Sequence
from decimal import Decimal
from fractions import Fraction
from typing import Any

import numpy as np
import pandas as pd

_WIDEST = 22  # characters that still fit a chart's column


def lined_up(values: Sequence[Fraction | float], digits: int) -> list[str]:
    """Each to at least `digits` digits, with the same decimal places if that is not too wide."""
    exact = [Decimal(top) / bottom for top, bottom in (each.as_integer_ratio() for each in values)]
    places = max(0, digits - 1 - min((each.adjusted() for each in exact if each), default=0))
    places = max(len(f"{each:.{places}f}".partition(".")[2].rstrip("0")) for each in exact)
    texts = [f"{each:,.{places}f}" for each in exact]
    if max(map(len, texts)) > _WIDEST:
        texts = [f"{each:.{digits - 1}e}".replace("e+", "e") if each else "0" for each in exact]
    return [text.replace("-", "−") for text in texts]


def ruler(wanted: Fraction, stored: float, beside: Sequence[float], digits: int) -> pd.DataFrame:
    """Rows of role, text and place. The stored number is at 0, and the furthest neighbour at ±1."""
    neighbours = [Fraction(each) for each in beside if math.isfinite(each)]
    values = [wanted, Fraction(stored), *neighbours]
    reach = max(abs(each - values[1]) for each in values)
    return pd.DataFrame(
        {
            "role": ["wanted", "stored", *["neighbour"] * len(neighbours)],
            "text": [lined_up([each], digits)[0] for each in values],
            "place": [float((each - values[1]) / reach) for each in values],
        }
    )


def ruler_around(wanted: Fraction, stored: np.floating[Any]) -> pd.DataFrame:
    """The same for a NumPy float, whose neighbours follow from its dtype."""
    beside = [float(np.nextafter(stored, stored.dtype.type(end))) for end in (-np.inf, np.inf)]
    return ruler(wanted, float(stored), beside, telling_digits(stored.dtype))


def ruler_of_sum(first: np.floating[Any], second: np.floating[Any]) -> pd.DataFrame:
    return ruler_around(Fraction(float(first)) + Fraction(float(second)), first + second)


def telling_digits(dtype: np.dtype[Any]) -> int:
    """Enough digits to show where a number lies between two neighbours of this dtype."""
    return 18 if dtype == np.float64 else 10
