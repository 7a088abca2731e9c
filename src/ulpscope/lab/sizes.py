"""Checks on the shapes that a scenario's parameters lead to."""

from ulpscope.errors import InputError

# Every tensor is also held in float64, several times over.
MOST_VALUES = 2**24


def conv_output_size(
    size: int, kernel: int, stride: int = 1, padding: int = 0, dilation: int = 1
) -> int:
    """The output's height or width. Less than 1 means that the kernel does not fit."""
    return (size + 2 * padding - dilation * (kernel - 1) - 1) // stride + 1


def require_fits(values: int, parameters: str) -> None:
    """Refuse a tensor of more than `MOST_VALUES`, naming the `parameters` to lower."""
    if values > MOST_VALUES:
        raise InputError(
            f"a tensor would hold {values:,} values, past the limit of {MOST_VALUES:,}: "
            f"lower {parameters}"
        )
