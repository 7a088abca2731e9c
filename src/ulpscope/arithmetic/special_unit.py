"""The GPU's special-function unit, which gives 2^x, 1/x and 1/√x in one instruction each.

Its results are not correctly rounded, but each depends on the mantissa alone. `special_unit.npz`
holds, for every mantissa, how many ULPs an H100's result lies above the one that is computed here.
"""

from collections.abc import Callable
from functools import cache
from importlib.resources import files
from typing import Any

import numba
import numpy as np
from numpy.typing import NDArray

from ulpscope.arithmetic import jit
from ulpscope.arithmetic.formats import Floats
from ulpscope.arithmetic.jit import bits_of, compiled, float_of

Table = NDArray[np.int8]
_MANTISSA, _ONE = 0x7FFFFF, 0x3F800000
_LEAST_NORMAL = np.float32(2.0**-126)
# Of Taylor's series for 2^f around one half, highest first. A library's exp2 may vary by platform.
_SERIES = (
    *(1.4392149516e-07, 1.8689523146e-06, 2.1570623008e-05, 2.1783881591e-04, 1.8856498765e-03),
    *(1.3602088629e-02, 7.8494663241e-02, 0.33973158418307, 0.98025814346855, 1.41421356237310),
)


def fma(a: Any, b: Any, c: Any) -> Floats:
    """a · b + c in float32, rounded once."""
    result: Floats = _fma_ufunc()(a, b, c, dtype=np.float32)
    return result


def ex2(x: Floats) -> Floats:
    """Results below the least normal number are flushed to zero."""
    return _applied(_ex2, "ex2", x)


def rcp(x: Floats) -> Floats:
    """Right where both x and 1/x are normal numbers."""
    return _applied(_rcp, "rcp", x)


def rsqrt(x: Floats) -> Floats:
    return _applied(_rsqrt, "rsqrt", x)


def _fused(a: Any, b: Any, c: Any) -> Any:
    return jit.fma(a, b, c)


@cache
def _fma_ufunc() -> Any:
    try:
        return numba.vectorize(["f4(f4, f4, f4)"], cache=True)(_fused).ufunc
    except RuntimeError:  # no cache folder is writable
        return numba.vectorize(["f4(f4, f4, f4)"])(_fused).ufunc


@cache
def _table(name: str) -> Table:
    with (files(__package__) / "special_unit.npz").open("rb") as file, np.load(file) as tables:
        return np.asarray(tables[name])


def _applied(kernel: Callable[[Floats, Table, Floats], None], name: str, x: Floats) -> Floats:
    result = np.empty(np.shape(x), np.float32)
    kernel(np.ascontiguousarray(x, np.float32).reshape(-1), _table(name), result.reshape(-1))
    return result


@compiled
def _ex2(values: Floats, table: Table, results: Floats) -> None:
    # Two loops, since the look-up would keep the first from becoming vector code.
    fixed = np.empty(len(values), np.int32)
    for i in range(len(values)):
        # The input is cut to 23 fraction bits. A negative one is complemented, unless it is whole.
        size = abs(values[i])
        steps = np.int32((size if size < 200 else np.float32(200)) * np.float32(2**23))
        fixed[i] = (~steps if steps & _MANTISSA else -steps) if values[i] < 0 else steps
        offset, total = np.int32(fixed[i] & _MANTISSA) * 2.0**-23 - 0.5, 0.0
        for coefficient in _SERIES:
            total = total * offset + coefficient
        results[i] = total
    for i in range(len(values)):
        exponent = fixed[i] >> 23
        bits = bits_of(results[i]) + table[np.uint32(fixed[i] & _MANTISSA)] + (exponent << 23)
        result = float_of(0 if exponent < -126 else 0x7F800000 if exponent > 127 else bits)
        results[i] = result if values[i] == values[i] else values[i]


@compiled
def _rcp(values: Floats, table: Table, results: Floats) -> None:
    for i in range(len(values)):
        nearest = np.float32(1) / values[i]
        results[i] = float_of(bits_of(nearest) + table[np.uint32(bits_of(values[i]) & _MANTISSA)])


@compiled
def _rsqrt(values: Floats, table: Table, results: Floats) -> None:
    for i in range(len(values)):
        results[i] = 1 / np.sqrt(np.float64(values[i]))
        if 0 < values[i] < np.inf:
            normal = values[i] * np.float32(2**24) if values[i] < _LEAST_NORMAL else values[i]
            # The table covers 1 to 4, so the exponent's lowest bit is part of the index.
            place = np.uint32((bits_of(normal) - _ONE) & 0xFFFFFF)
            results[i] = float_of(bits_of(results[i]) + table[place])
