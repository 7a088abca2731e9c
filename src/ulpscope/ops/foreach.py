"""The operations on lists of tensors that optimizers and gradient clipping use on a GPU."""

from collections.abc import Callable
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ulpscope import torch_internals
from ulpscope.arithmetic import lanes
from ulpscope.arithmetic.array_operations import where
from ulpscope.arithmetic.formats import Floats
from ulpscope.ops.elementwise import ADDITIONS, add_product, add_quotient, lerp, times_reciprocal
from ulpscope.ops.rule import by_rule, filled
from ulpscope.ops.tensors import has_no_gaps, in_memory_order, shared_dtype, to_array, with_arrays
from ulpscope.traces.calls import Match

_CHUNK, _THREADS, _TOTALS = 65_536, 512, 4  # a block of threads takes one chunk of a tensor

# Each takes the operation's arguments, with one array or number in place of each list.
_FORMULAS: dict[str, Callable[..., Any]] = {
    **ADDITIONS,
    "mul": lambda x, y: x * y,
    "div": lambda x, y: x / y,
    "neg": np.negative,
    "sqrt": np.sqrt,
    "reciprocal": np.reciprocal,
    "lerp": lerp,
    "addcmul": add_product,
    "addcdiv": add_quotient,
    **dict.fromkeys(("maximum", "clamp_min"), lambda x, y: where(np.isnan(x) | (x > y), x, y)),
    **dict.fromkeys(("minimum", "clamp_max"), lambda x, y: where(np.isnan(x) | (x < y), x, y)),
}
# Their tensors may hold numbers for the whole list, or lie on the CPU.
_UNKNOWN_FORMS = ("div.Tensor", "addcmul.Tensor", "addcdiv.Tensor", "lerp.List")


def _read(operation: Any, formula: Callable[..., Any], *args: Any, **kwargs: Any) -> Match | None:
    count = len(args[0])
    columns = [each if isinstance(each, list | tuple) else [each] * count for each in args]
    if not count or any(len(column) != count for column in columns):
        return None
    tensors = [x for column in columns if isinstance(column[0], Tensor) for x in column]
    numbers = [x for column in columns if not isinstance(column[0], Tensor) for x in column]
    shapes = [x.shape for x in args[0]]
    lists = (x for x in args[1:] if isinstance(x, list | tuple) and isinstance(x[0], Tensor))
    if not shared_dtype(*tensors) or any([x.shape for x in each] != shapes for each in lists):
        return None
    if any(isinstance(x, Tensor) and x.ndim for x in args):
        return None
    if any(type(x) not in (int, float) for x in numbers):
        return None

    def emulated() -> list[Tensor] | None:
        outputs = [
            filled(torch.empty_like(row[0]), formula(*with_arrays(row), **kwargs))
            for row in zip(*columns, strict=True)
        ]
        if not torch_internals.is_in_place(operation):
            return outputs
        torch_internals.copy_each(args[0], outputs)
        return None

    name = operation.overloadpacket.__name__.strip("_")
    # If a tensor has gaps, PyTorch falls back on a loop, whose division rounds differently.
    is_proved = name != "foreach_div" or all(map(has_no_gaps, tensors))
    rule = "one formula in float32 for the whole list"
    return by_rule(name, rule, tuple(tensors), emulated, is_proved=is_proved)


def _sum_of_squares(chunk: Floats, has_remainder: bool) -> Floats:
    """A thread loads four neighbours if none is left over, and otherwise four that lie apart."""
    totals = lanes.lane_totals(chunk, _THREADS * _TOTALS, factors=chunk)
    by_thread = totals.reshape(_TOTALS, -1).T if has_remainder else totals.reshape(-1, _TOTALS)
    return lanes.by_warps(lanes.in_order(by_thread))


def _read_norms(tensors: list[Tensor], order: float = 2, dtype: Any = None) -> Match | None:
    if not tensors or order != 2 or dtype or not shared_dtype(*tensors):
        return None

    def length(x: Tensor) -> Tensor:
        values = to_array(in_memory_order(x)).reshape(-1)
        chunks = np.split(values, range(_CHUNK, len(values), _CHUNK))
        sums = [_sum_of_squares(chunk, len(values) % _TOTALS > 0) for chunk in chunks]
        total = lanes.by_warps(lanes.lane_totals(np.array(sums), _THREADS))
        return filled(x.new_empty(()), np.sqrt(total))

    is_proved = all(has_no_gaps(x) and x.storage_offset() % _TOTALS == 0 for x in tensors)
    name, rule = "foreach_norm", f"squares added in {_THREADS} threads"
    return by_rule(name, rule, tuple(tensors), lambda: [*map(length, tensors)], is_proved=is_proved)


def _readers() -> dict[Any, Any]:
    readers: dict[Any, Any] = {torch_internals.NORM_OF_EACH: _read_norms}
    for name, formula in _FORMULAS.items():
        forms = (torch_internals.forms_of(f"_foreach_{name}{end}") for end in ("", "_"))
        for operation in chain(*forms):
            form = f"{name}.{str(operation).rpartition('.')[2]}"
            if not form.endswith("out") and form not in _UNKNOWN_FORMS:
                chosen = times_reciprocal if form == "div.Scalar" else formula
                readers[operation] = partial(_read, operation, chosen)
    return readers


READERS = _readers()
