import hashlib

import numpy as np
import pytest

from ulpscope.arithmetic import special_unit


@pytest.mark.parametrize(
    ("name", "count", "digest"),
    [
        ("ex2", 2**23, "cce5df10202dbfcd"),
        ("rcp", 2**23, "c408381446132e07"),
        ("rsqrt", 2**24, "218fc04d27177326"),
    ],
)
def test_every_mantissa_has_the_result_that_an_h100_gave(name, count, digest):
    from_one_up = (np.arange(count, dtype=np.int32) + 0x3F800000).view(np.float32)
    results = getattr(special_unit, name)(from_one_up).astype("<f4")
    assert hashlib.sha256(results.tobytes()).hexdigest()[:16] == digest
