"""The shapes of a call, and the call seen as many dot products."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np

from ulpscope.arithmetic.formats import Floats
from ulpscope.arithmetic.schedule import Indices

Operation = Literal["linear", "bmm", "conv2d", "conv_transpose2d", "sum"]
Shape = tuple[int, ...]


@dataclass(frozen=True)
class Geometry:
    """Shapes follow torch.nn.functional, but for these.

    linear: (rows, K) and (columns, K). bmm: the same behind a batch.
    sum: (outer, K, inner), summed over K, with a weight of K ones.
    """

    op: Operation
    input_shape: Shape
    weight_shape: Shape
    stride: Shape = (1, 1)
    padding: Shape = (0, 0)
    dilation: Shape = (1, 1)
    groups: int = 1
    output_padding: Shape = (0, 0)

    @property
    def is_conv(self) -> bool:
        return self.op in ("conv2d", "conv_transpose2d")

    @property
    def channels(self) -> int:
        """The input channels that one output sums over."""
        return self.input_shape[1] // self.groups if self.is_conv else self.weight_shape[-1]

    @property
    def taps(self) -> int:
        return math.prod(self.weight_shape[2:]) if self.is_conv else 1

    @property
    def reach(self) -> Shape:
        """How far a convolution's last tap lies from its first."""
        return tuple(d * (k - 1) for d, k in zip(self.dilation, self.weight_shape[2:], strict=True))

    @cached_property
    def output_shape(self) -> Shape:
        if self.op == "sum":
            return self.input_shape[0], self.input_shape[2]
        if not self.is_conv:
            return *self.input_shape[:-1], self.weight_shape[-2]
        batch, _, *sizes = self.input_shape
        axes = zip(sizes, self.stride, self.padding, self.reach, self.output_padding, strict=True)
        if self.op == "conv2d":
            sizes = [(size + 2 * pad - reach - 1) // s + 1 for size, s, pad, reach, _ in axes]
            return batch, self.weight_shape[0], *sizes
        sizes = [(size - 1) * s - 2 * pad + reach + more + 1 for size, s, pad, reach, more in axes]
        return batch, self.weight_shape[1] * self.groups, *sizes

    def fault(self) -> str | None:
        """Why PyTorch would refuse these shapes, or None."""
        ranks = {"linear": (2, 2), "bmm": (3, 3), "sum": (3, 1)}.get(self.op, (4, 4))
        shapes = f"input is {self.input_shape} and weight is {self.weight_shape}"
        if (len(self.input_shape), len(self.weight_shape)) != ranks:
            return f"{self.op} needs a {ranks[0]}-D input and a {ranks[1]}-D weight, but {shapes}"
        if min(*self.input_shape, *self.weight_shape) < 1:
            return f"there is nothing to compute: {shapes}"
        for name, least in (("stride", 1), ("padding", 0), ("dilation", 1), ("output_padding", 0)):
            if len(getattr(self, name)) != 2 or min(getattr(self, name)) < least:
                return f"{name} must be one or two whole numbers of {least} or more"
        if self.groups < 1 or self.weight_shape[0] % self.groups:
            return f"groups must divide the weight's first dimension, but is {self.groups}"
        expected = {
            "conv2d": self.weight_shape[1 % ranks[1]] * self.groups,
            "conv_transpose2d": self.weight_shape[0],
        }.get(self.op, self.weight_shape[-1])
        if self.input_shape[2 if self.op == "bmm" else 1] != expected:
            return f"the input should have {expected} channels, but {shapes}"
        limits = zip(self.output_padding, self.stride, self.dilation, strict=True)
        if any(more >= max(stride, dilation) for more, stride, dilation in limits):
            return "output_padding must be smaller than stride or dilation"
        if min(self.output_shape) < 1:
            return f"the kernel, with its dilation, is larger than the padded input: {shapes}"
        return None

    @property
    def multiply_adds(self) -> int:
        return math.prod(self.output_shape) * self.channels * self.taps


class Operand(NamedTuple):
    """Term t of line i in group g is `values[groups[g] + lines[i] + terms[t]]`.

    Offsets stand in for an unfolded copy, which for a convolution is `taps` times larger.
    """

    values: Floats
    groups: Indices
    lines: Indices
    terms: Indices


def lower(geometry: Geometry, input: Floats, weight: Floats) -> tuple[Operand, Operand]:
    """The input and weight, such that each output is one line of each multiplied and summed."""
    if geometry.op == "conv_transpose2d":
        return _lower_transposed(geometry, input, weight)
    if geometry.op == "conv2d":
        (top, left), (height, width) = geometry.padding, input.shape[2:]
        padded = input
        if top or left:
            padded = np.zeros((*input.shape[:2], height + 2 * top, width + 2 * left), np.float32)
            padded[:, :, top : top + height, left : left + width] = input
        filters = weight.reshape(geometry.groups, -1, geometry.channels * geometry.taps)
        return _windows(geometry, padded, geometry.stride), _matrices(filters)
    if geometry.op == "sum":
        outer, count, inner = input.shape
        lines = _grid((outer, count * inner), (inner, 1))
        summed = Operand(_flat(input), _grid((1, 0)), lines, _grid((count, inner)))
        return summed, _matrices(weight.reshape(1, 1, count))
    if geometry.op == "linear":
        return _matrices(input[None]), _matrices(weight[None])
    return _matrices(input), _matrices(weight)


def as_output(geometry: Geometry, products: Floats) -> Floats:
    """From (group, input line, weight line) to the call's own output shape."""
    if geometry.is_conv:
        groups, _, filters = products.shape
        products = products.reshape(groups, geometry.input_shape[0], -1, filters)
        products = products.transpose(1, 0, 3, 2)
    return np.ascontiguousarray(products).reshape(geometry.output_shape)


def terms_at(
    geometry: Geometry, operands: tuple[Operand, Operand], outputs: Indices
) -> tuple[Floats, Floats]:
    """The factors of each of these flat output indices, as (output, term) arrays."""
    input, weight = operands
    filters = len(weight.lines)
    if geometry.is_conv:
        batch, _, height, width = geometry.output_shape
        grid = (batch, geometry.groups, filters, height * width)
        sample, group, filter, pixel = np.unravel_index(outputs, grid)
        line = sample * height * width + pixel
    else:
        grid3 = (len(input.groups), len(input.lines), filters)
        group, line, filter = np.unravel_index(outputs, grid3)
    return (
        input.values[(input.groups[group] + input.lines[line])[:, None] + input.terms],
        weight.values[(weight.groups[group] + weight.lines[filter])[:, None] + weight.terms],
    )


def spread_bias(geometry: Geometry, bias: Floats) -> Floats:
    """The bias of each output, as a view."""
    return np.broadcast_to(bias[:, None, None] if geometry.is_conv else bias, geometry.output_shape)


def _lower_transposed(geometry: Geometry, input: Floats, weight: Floats) -> tuple[Operand, Operand]:
    # A transposed convolution is a plain one, with its taps reversed, over a spread-out input.
    sizes = list(zip(geometry.output_shape[2:], geometry.reach, geometry.padding, strict=True))
    spread = np.zeros((*input.shape[:2], *(n + r + 2 * p for n, r, p in sizes)), np.float32)
    rows, columns = (
        slice(reach, reach + (count - 1) * stride + 1, stride)
        for reach, count, stride in zip(
            geometry.reach, input.shape[2:], geometry.stride, strict=True
        )
    )
    spread[:, :, rows, columns] = input
    rows, columns = (slice(pad, pad + count + reach) for count, reach, pad in sizes)
    windows = _windows(geometry, spread[:, :, rows, columns], (1, 1))
    reversed_taps = windows.terms.reshape(geometry.channels, -1)[:, ::-1].ravel()
    grouped = weight.reshape(geometry.groups, geometry.channels, -1, geometry.taps)
    filters = grouped.transpose(0, 2, 1, 3).reshape(geometry.groups, weight.shape[1], -1)
    return windows._replace(terms=reversed_taps), _matrices(filters)


def _windows(geometry: Geometry, padded: Floats, stride: Shape) -> Operand:
    batch, all_channels, height, width = padded.shape
    plane = height * width
    (rows, columns), (tall, wide) = geometry.output_shape[2:], geometry.weight_shape[2:]
    down, across = geometry.dilation
    return Operand(
        _flat(padded),
        _grid((geometry.groups, geometry.channels * plane)),
        _grid((batch, all_channels * plane), (rows, stride[0] * width), (columns, stride[1])),
        _grid((geometry.channels, plane), (tall, down * width), (wide, across)),
    )


def _matrices(stack: Floats) -> Operand:
    groups, lines, terms = stack.shape
    return Operand(
        _flat(stack), _grid((groups, lines * terms)), _grid((lines, terms)), _grid((terms, 1))
    )


def _flat(array: Floats) -> Floats:
    # Numba would compile everything a second time for a read-only array.
    return np.require(array, np.float32, ("C", "W", "A")).ravel()


def _grid(*axes: tuple[int, int]) -> Indices:
    """The offsets of a grid, given each axis's length and stride."""
    offsets = np.arange(axes[0][0], dtype=np.int64) * axes[0][1]
    for length, stride in axes[1:]:
        offsets = (offsets[:, None] + np.arange(length) * stride).ravel()
    return offsets
