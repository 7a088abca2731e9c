import ml_dtypes
import numpy as np
import pytest

from tests.arithmetic.values import bits
from ulpscope.arithmetic.formats import E4M3, E5M2, round_to


@pytest.mark.parametrize(
    ("format", "dtype"), [(E4M3, ml_dtypes.float8_e4m3fn), (E5M2, ml_dtypes.float8_e5m2)]
)
def test_every_float16_rounds_as_ml_dtypes_rounds_it(format, dtype):
    # These include every FP8 number, every tie between two of them, and overflow.
    values = np.arange(2**16, dtype=np.uint16).view(np.float16).astype(np.float32)
    with np.errstate(over="ignore", invalid="ignore"):
        assert bits(round_to(values, format)) == bits(values.astype(dtype).astype(np.float32))
    limits = ml_dtypes.finfo(dtype)
    assert (format.largest, 2.0**format.min_exponent) == (float(limits.max), float(limits.tiny))
