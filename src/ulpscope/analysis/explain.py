"""Say exactly how a GPU got its result, and prove it by reproducing every bit."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from numbers import Integral
from typing import Any

import torch

from ulpscope.arithmetic.formats import FORMATS
from ulpscope.arithmetic.plans import Plan
from ulpscope.errors import InputError
from ulpscope.ops.dot.geometry import Conv2d, Geometry, Linear
from ulpscope.ops.dot.search import Search
from ulpscope.ops.tensors import DTYPE_NAMES, DTYPES, Shape, to_array

Tensor = torch.Tensor
Pair = int | Sequence[int]


class Explanation:
    """`plan` reproduces `matched` of the `total` outputs bit for bit."""

    plan: Plan
    matched: int
    total: int

    def __init__(self, search: Search) -> None:
        self._search = search
        self.plan, self.matched = search.best()
        self.total = search.output.size

    @property
    def exact(self) -> bool:
        """Whether a replay matched every output. Any NaN matches any other."""
        return self.matched == self.total

    @property
    def share(self) -> float:
        return self.matched / self.total

    @cached_property
    def alternatives(self) -> tuple[Plan, ...]:
        """Up to four other plans that this data can't tell from an exact `plan`."""
        return self._search.alternatives(self.plan) if self.exact else ()

    def replay(self, input: Tensor) -> Tensor:
        """The output for another input, by the same plan, weight and bias.

        For an input of another shape, the GPU itself may choose another kernel.
        """
        search = self._search
        _check_tensor("input", input, DTYPES[search.dtype.name])
        geometry, shape = _fit(search.geometry, input)
        values = to_array(input).reshape(geometry.input_shape)
        output = geometry.replay(self.plan, values, search.weight, search.bias, search.dtype)
        return torch.from_numpy(output).view(shape).to(input.device, input.dtype)

    def __str__(self) -> str:
        count = f"{self.matched:,} of {self.total:,} outputs"
        if not self.exact:
            return f"No known plan is exact. The closest reproduces {count}: {self.plan}."
        lines = [f"{count} reproduced bit for bit: {self.plan}."]
        if self.alternatives:
            lines.append("This data can't tell that plan from others, such as:")
            lines += [f"- {_told_apart(each, self.plan)}" for each in self.alternatives]
        return "\n".join(lines)

    def __repr__(self) -> str:
        return f"<Explanation of {self.matched:,} of {self.total:,} outputs: {self.plan}>"


def explain(
    op: str,
    output: Tensor,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    stride: Pair = 1,
    padding: Pair | str = 0,
    dilation: Pair = 1,
    groups: int = 1,
) -> Explanation:
    """Search for the plan behind `output`, from the numbers alone.

    `op` is "linear" or "conv2d", and the rest is as in `torch.nn.functional`. The tensors share
    one dtype, float32, float16 or bfloat16, and may be on any device.
    """
    if op not in ("linear", "conv2d"):
        raise InputError(f"op must be linear or conv2d, not {op!r}")
    _check_tensor("output", output, None)
    for name, tensor in {"input": input, "weight": weight, "bias": bias}.items():
        if name != "bias" or tensor is not None:
            _check_tensor(name, tensor, output.dtype)

    geometry: Geometry = Linear((), tuple(weight.shape))
    if op == "conv2d":
        geometry = _conv_geometry(tuple(weight.shape), stride, padding, dilation, groups)
    elif (stride, padding, dilation, groups) != (1, 0, 1, 1):
        raise InputError("stride, padding, dilation and groups are for conv2d, not for linear")
    geometry, shape = _fit(geometry, input)
    if tuple(output.shape) != shape:
        raise InputError(f"output is {tuple(output.shape)}, but this {op} call would give {shape}")
    if bias is not None and bias.shape != weight.shape[:1]:
        raise InputError(f"bias is {tuple(bias.shape)}, but should be ({len(weight)},)")

    # Copies, since the answer outlives this call and the caller may change its tensors.
    return Explanation(
        Search(
            geometry,
            FORMATS[DTYPE_NAMES[output.dtype]],
            to_array(input).reshape(geometry.input_shape).copy(),
            to_array(weight).copy(),
            None if bias is None else to_array(bias).copy(),
            to_array(output).reshape(geometry.output_shape).copy(),
        )
    )


def _check_tensor(name: str, tensor: object, dtype: torch.dtype | None) -> None:
    if not isinstance(tensor, Tensor):
        raise InputError(f"{name} must be a torch tensor, not {type(tensor).__name__}")
    if tensor.layout != torch.strided or tensor.is_meta:
        raise InputError(f"{name} must be a dense tensor that holds values")
    if tensor.dtype not in DTYPE_NAMES:
        raise InputError(f"{name} must be float32, float16 or bfloat16, not {tensor.dtype}")
    if dtype and tensor.dtype != dtype:
        raise InputError(f"{name} is {tensor.dtype}, but the output is {dtype}: they must agree")


def _conv_geometry(
    weight_shape: Shape, stride: Pair, padding: Pair | str, dilation: Pair, groups: int
) -> Geometry:
    if not isinstance(groups, Integral):
        raise InputError(f"groups must be a whole number, not {groups!r}")
    if len(weight_shape) != 4:
        raise InputError(f"conv2d needs a 4-D weight, but weight is {weight_shape}")
    strides, dilations = _pair("stride", stride), _pair("dilation", dilation)
    geometry = Conv2d((), weight_shape, strides, (0, 0), dilations, int(groups))
    if padding == "same":
        if any(reach % 2 for reach in geometry.reach):
            raise InputError('padding "same" is uneven for this kernel: pad the input yourself')
        padding = [reach // 2 for reach in geometry.reach]
    return geometry if padding == "valid" else replace(geometry, padding=_pair("padding", padding))


def _pair(name: str, given: object) -> Shape:
    values: list[Any] = list(given) if isinstance(given, Sequence) else [given]
    if len(values) not in (1, 2) or not all(isinstance(value, Integral) for value in values):
        raise InputError(f"{name} must be one or two whole numbers, not {given!r}")
    return int(values[0]), int(values[-1])


def _fit(geometry: Geometry, input: Tensor) -> tuple[Geometry, Shape]:
    """The geometry for this input, and the shape in which torch would give the output."""
    is_linear, shape = isinstance(geometry, Linear), tuple(input.shape)
    if is_linear:
        shape = (math.prod(shape[:-1]), *shape[-1:])
    elif input.ndim == 3:
        shape = (1, *shape)
    geometry = replace(geometry, input_shape=shape)
    if fault := geometry.fault():
        raise InputError(fault)
    if is_linear:
        return geometry, (*input.shape[:-1], geometry.filters)
    return geometry, geometry.output_shape[-input.ndim :]


def _told_apart(rival: Plan, plan: Plan) -> str:
    if rival.core and rival.core != plan.core:
        return f"{rival} ({rival.core.architecture.title()}'s tensor core)"
    return str(rival)
