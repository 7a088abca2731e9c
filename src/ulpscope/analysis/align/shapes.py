"""Text does not always fix a tensor's shape. The other outputs of a comparison can."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ulpscope.analysis.sides import Side
from ulpscope.errors import InputError

_NAMES = ("A", "B", "the reference")
SAVE_WHOLE = (
    "save the whole tensor with torch.save(x, 'x.pt') or np.save('x.npy', x), or print it after "
    "torch.set_printoptions(profile='full') or np.set_printoptions(threshold=sys.maxsize)"
)


def aligned(sides: Sequence[Side]) -> list[Side]:
    """The sides, each in the reading and the shape that fit the others."""
    if shortened := next((side for side in sides if side.cuts), None):
        sides = [_visible_part(side, shortened) for side in sides]
    sides = [_with_columns_of(sides[0], side) for side in sides]
    # The side that is surest of its shape sets it.
    name, model = min(
        zip(_NAMES, sides, strict=False),
        key=lambda each: (
            each[1].from_table,
            bool(each[1].ambiguity),
            bool(each[1].other_readings),
        ),
    )
    if model.ambiguity:
        raise InputError(f"{name}: {model.ambiguity}")
    for reading in (model, *model.other_readings):
        fitted = [_fitted(side, reading.shape) for side in sides]
        if all(side.shape == reading.shape for side in fitted):
            return fitted
    return list(sides)


def _with_columns_of(model: Side, side: Side) -> Side:
    """If two tables name the same columns, the second with them in the first one's order."""
    wanted, names = model.column_names, side.column_names
    if wanted == names or len(set(names)) < len(names) or sorted(wanted) != sorted(names):
        return side
    order, axis = [names.index(name) for name in wanted], len(side.shape) - 1
    return replace(
        side,
        values=side.values.take(order, axis),
        print_error=None if side.print_error is None else side.print_error.take(order, axis),
        notes=(*side.notes, "matched its columns to A's by name"),
        other_readings=(),
    )


def _fitted(side: Side, shape: tuple[int, ...]) -> Side:
    """A table takes any shape that only adds ones to its own."""
    for reading in (side, *side.other_readings) if side.from_table else ():
        if [n for n in reading.shape if n != 1] == [n for n in shape if n != 1]:
            return reading.reshaped(shape)
    return side


def _visible_part(side: Side, shortened: Side) -> Side:
    """What the shortened printout would have shown of `side`."""
    cuts, shape = shortened.cuts, shortened.shape
    if side.cuts == cuts and side.shape == shape:
        return side
    if (
        side.cuts
        or len(side.shape) != len(shape)
        or any(side.shape[a] <= shape[a] for a, _ in cuts)
    ):
        raise InputError(f'the printouts were not shortened with "..." alike: {SAVE_WHOLE}')
    values, print_error = side.values, side.print_error
    for axis, before in cuts:
        shown = np.append(np.arange(before), np.arange(before - shape[axis], 0))
        values = values.take(shown, axis)
        print_error = None if print_error is None else print_error.take(shown, axis)
    return replace(side, values=values, print_error=print_error, cuts=cuts, other_readings=())
