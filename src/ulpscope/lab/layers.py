"""A traced run, read as layers of sums: matmuls, convs and plain sums, with functions between."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import torch

from ulpscope.arithmetic.formats import TF32, Doubles, Floats, Rounding, round_to
from ulpscope.arithmetic.plans import Plan
from ulpscope.arithmetic.scalar import chain_sums, unit_of
from ulpscope.arithmetic.schedule import Indices, schedule_of
from ulpscope.ops.dot.call import DotCall
from ulpscope.ops.dot.geometry import Conv2d
from ulpscope.ops.tensors import to_array
from ulpscope.torch_internals import DispatchMode
from ulpscope.traces.agreement import only_moves_values
from ulpscope.traces.calls import tensors_among
from ulpscope.traces.events import Event, Trace

PADDING = -1  # as the place of an input
_CHECKED_VALUES = 4096  # that must pass from one layer to the next
_FUNCTION_ERROR = 1e-5  # the most that float32 may move them, as a share of the largest

Terms = tuple[Indices, Floats, Floats]  # the places of inputs, their weights, and the biases


@dataclass
class Layer:
    """One float32 call whose every output is a sum, from a trace that kept its tensors."""

    event: Event
    axes: tuple[int, ...] = ()  # those that a plain sum adds over
    # The functions that are then applied to each sum, with their names.
    functions: list[tuple[str, Callable[[torch.Tensor], Any]]] = field(default_factory=list)

    @property
    def kind(self) -> str:
        if not isinstance(self.event.call, DotCall):
            return "Sum"
        shape = self.event.call.geometry
        if not isinstance(shape, Conv2d):
            return "Matmul"
        if shape.is_depthwise:
            return "Depthwise conv"
        return "1×1 conv" if shape.taps == 1 else "Conv"

    @property
    def plan(self) -> Plan | None:
        return self.event.plan if isinstance(self.event.plan, Plan) else None

    @property
    def shortening(self) -> Rounding | None:
        """How its inputs were rounded to TF32, if they were."""
        if not (self.event.used_tf32 and self.event.used_tf32.value):
            return None
        return self.plan.rounding if self.plan else "even"

    @cached_property
    def operands(self) -> list[Any]:
        return [None if each is None else to_array(each) for each in self.event.operands]

    @cached_property
    def inputs(self) -> Floats:
        return np.ravel(self.operands[0])

    @cached_property
    def sums(self) -> Floats:
        return to_array(self.event.results[0]).ravel()

    @cached_property
    def _lines(self) -> Any:
        """The call's lines of terms, with each input replaced by its place."""
        if not isinstance(self.event.call, DotCall):
            places = np.arange(self.inputs.size).reshape(self.event.inputs[0].shape)
            last = range(-len(self.axes), 0)
            return np.moveaxis(places, self.axes, last).reshape(self.sums.size, -1)
        # `lower` only copies float32 values, so it can carry the bits of whole numbers. They count
        # from 1, since padding reads as 0.
        counted = np.arange(1, self.inputs.size + 1, dtype=np.int32).view(np.float32)
        input, weight, _ = self.operands
        return self.event.call.geometry.lower(counted.reshape(input.shape), weight)

    def terms(self, outputs: Indices) -> Terms:
        """A row for each of these flat outputs."""
        biases = np.zeros(len(outputs), np.float32)
        if not isinstance(self.event.call, DotCall):
            places = self._lines[outputs]
            return places, np.ones(places.shape, np.float32), biases
        shape, bias = self.event.call.geometry, self.operands[2]
        counted, weights = shape.terms_at(self._lines, outputs)
        if bias is not None:
            biases = shape.spread_bias(bias).flat[outputs]
        return counted.view(np.int32).astype(np.int64) - 1, weights, biases

    def given(self, places: Indices) -> Floats:
        return np.where(places == PADDING, np.float32(0), self.inputs[places])

    def passed_on(self, sums: Any) -> Doubles:
        """What its functions make of these sums, in float64."""
        values = torch.from_numpy(np.array(sums, np.float64))
        for _, function in self.functions:
            values = function(values)
        return values.numpy()

    def leads_to(self, values: Floats) -> bool:
        """Whether these are its first outputs, in their order. A sample of them is checked."""
        if values.size > self.sums.size:
            return False
        at = np.arange(0, values.size, values.size // _CHECKED_VALUES + 1)
        own, given = self.passed_on(self.sums[at]), values[at]
        rounding = _FUNCTION_ERROR * np.abs(own[np.isfinite(own)]).max(initial=0)
        return np.allclose(own, given, rtol=0, atol=rounding, equal_nan=True)

    def tf32_moves(self, outputs: Indices, terms: Terms) -> Doubles:
        """How far each sum is moved by rounding its inputs to TF32, and by the bits cut off it."""
        if not self.shortening:
            return np.zeros((2, len(outputs)))
        places, weights, biases = terms
        factors = np.stack([self.given(places), weights])
        # Float64 holds each product exactly.
        short = round_to(factors, TF32, self.shortening).prod(0, np.float64)
        rounded = (short - factors.prod(0, np.float64)).sum(-1)
        return np.stack([rounded, self._core_sums(outputs, factors, biases) - short.sum(-1)])

    def _core_sums(self, outputs: Indices, factors: Floats, biases: Floats) -> Doubles:
        """What the tensor core made of the products, before float32 joined its subtotals.

        With no plan the two can't be told apart, so this is the whole sum, less its bias.
        """
        if not self.plan:
            return np.asarray(self.sums[outputs].astype(np.float64) - biases)
        unit = unit_of(self.plan.core, self.plan.rounding)
        order, bounds, _ = schedule_of.__wrapped__(self.plan, unit.block)
        starts = biases if self.plan.bias == "first" else np.zeros_like(biases)
        sums = [
            chain_sums(inputs, weights, start, unit, order, bounds).sum(dtype=np.float64)
            for inputs, weights, start in zip(*np.ascontiguousarray(factors), starts, strict=True)
        ]
        return np.asarray(np.array(sums) - starts)


class Arguments(DispatchMode):
    """Notes what a trace leaves out of each operation: a sum's axes, or the number to add."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.seen: list[tuple[Any, Any, Any]] = []

    def dispatch(self, operation: Any, args: Any, kwargs: Any, is_compiled: bool) -> Any:
        self.seen.append((operation, args[1:], kwargs))
        return operation(*args, **kwargs)


def layers_behind(output: Floats, trace: Trace, arguments: Arguments) -> list[Layer]:
    """The run's last layers, back as far as each one feeds the next and the last gives `output`."""
    events = [each for each in trace.calls if isinstance(each.call, DotCall) or each.name == "sum"]
    layers: list[Layer] = []
    for operation, others, options in arguments.seen:
        name = operation.overloadpacket.__name__
        if events and name == events[0].name:
            layers.append(layer := Layer(events.pop(0)))
            if name == "sum":
                layer.axes = tuple(others[0] if others else range(len(layer.event.inputs[0].shape)))
        elif layers and _is_function_of_one_value(operation, others):
            function = _with_arguments(operation, others, options)
            layers[-1].functions.append(("bias" if name == "add" else name, function))
    behind: list[Layer] = []
    for layer in reversed(layers):
        if layer.event.results[0].dtype != torch.float32 or not layer.leads_to(output):
            break
        behind.insert(0, layer)
        output = layer.inputs
    return behind


def _is_function_of_one_value(operation: Any, others: Any) -> bool:
    is_pointwise = torch.Tag.pointwise in operation.tags and not only_moves_values(operation)
    return is_pointwise and not tensors_among(others)


def _with_arguments(operation: Any, others: Any, options: Any) -> Callable[[torch.Tensor], Any]:
    return lambda values: operation(values, *others, **options)
