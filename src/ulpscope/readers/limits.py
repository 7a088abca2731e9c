"""How much a file may hold. Each limit is checked before the memory is asked for."""

import math

from ulpscope.errors import InputError

MAX_BYTES = 256_000_000  # of a file, and of what it unpacks to
MAX_TEXT_BYTES = 16_000_000
MAX_ELEMENTS = 20_000_000
MAX_TOTAL_ELEMENTS = 64_000_000  # of a file whose tensors are all compared
MAX_DIMENSIONS = 16
MAX_KEYS = 10_000
MAX_NAME_LENGTH = 4096  # which also bounds how deeply a file may nest


def check_bytes(count: int, what: str, limit: int) -> None:
    if count > limit:
        raise InputError(f"{what} is larger than the limit of {limit // 10**6} MB: save a slice")


def check_shape(shape: tuple[int, ...]) -> None:
    if len(shape) > MAX_DIMENSIONS:
        raise InputError(f"the tensor has more than the limit of {MAX_DIMENSIONS} dimensions")
    if any(type(length) is not int or length < 0 for length in shape):
        raise InputError("the file is damaged: a tensor's shape is not valid")
    # NumPy refuses vast lengths even if another length is zero.
    if math.prod(max(length, 1) for length in shape) > MAX_ELEMENTS:
        raise InputError(
            f"the tensor has more than the limit of {MAX_ELEMENTS:,} elements: save a slice"
        )


def check_keys(count: int) -> None:
    if count > MAX_KEYS:
        raise InputError(f"the file has more than the limit of {MAX_KEYS:,} entries")


def quoted(text: str) -> str:
    """Part of a user's text, fit for a one-line message."""
    return repr(text if len(text) <= 40 else text[:37] + "...")
