"""Checks on the shapes that a scenario's parameters lead to."""

from ulpscope.lab.parameters import ParameterError

# Every tensor is also held in float64, several times over.
MOST_VALUES = 2**24
# One call can't be cut into steps, since its shape picks its kernel. On a page, other visitors wait
# for it. These limits, on a tensor's values and on multiply-adds, keep that near 0.1 s.
SHORT_CALL = 2**21, 5 * 10**8
# A whole batch may take a few times as long, so that the layers of real networks fit.
WHOLE_BATCH = 5_000_000, 2 * 10**9


def require_fits(values: int, *parameters: str) -> None:
    """Refuse a tensor of more than `MOST_VALUES`, naming the `parameters` to lower."""
    if values > MOST_VALUES:
        raise ParameterError(
            f"a tensor would hold {values:,} values, past the limit of {MOST_VALUES:,}: "
            f"lower {_any_of(parameters)}"
        )


def require_short_call(
    values: int, multiply_adds: int, *parameters: str, limits: tuple[int, int] = SHORT_CALL
) -> None:
    """Refuse a call that would hold up a page's other visitors."""
    units = "values in a tensor", "multiply-adds"
    for size, most, unit in zip((values, multiply_adds), limits, units, strict=True):
        if size > most:
            raise ParameterError(
                f"one call would take {size:,} {unit}, past a page's limit of {most:,}: lower "
                f"{_any_of(parameters)}, or use the command ulpscope run"
            )


def _any_of(parameters: tuple[str, ...]) -> str:
    *others, last = (f"{{{name}}}" for name in parameters)
    return f"{', '.join(others)} or {last}" if others else last
