"""Watch code run on a real GPU, then find the plan of every call that it made."""

import json
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch

from ulpscope.analysis.explain.search import Search
from ulpscope.arithmetic.plans import Plan
from ulpscope.devices.base import Labelled, T
from ulpscope.devices.calls import Call, CallLog, Operands, to_array
from ulpscope.devices.flags import DEFAULT_FLAGS, Flags, applied
from ulpscope.devices.interception import intercepting
from ulpscope.devices.probes import revealing_operands, rounds_to_tf32
from ulpscope.devices.real import RealDevice
from ulpscope.devices.recognition import Recognised
from ulpscope.devices.recording import Entry
from ulpscope.devices.steps import Progress, Steps
from ulpscope.devices.tracing import kernel_names_of_each

# A few outputs would fit many plans, so a small call is made again on fresh inputs.
_LEAST_OUTPUTS = 128
_MOST_WORK = 20_000_000_000  # multiply-adds; a larger call takes too long to replay
_CALLS_PER_TRACE = 100
_HUNCHES = 4


class Recorder(RealDevice):
    """A real device that remembers the calls and the figures that are asked of it."""

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self.calls: dict[Call, None] = {}
        self.figures: dict[str, Any] = {}
        self._is_measuring = False
        self._plans: dict[object, list[Plan]] = defaultdict(list)

    def add(self, call: Call) -> None:
        if call.layout != "other" and call.geometry.multiply_adds <= _MOST_WORK:
            self.calls[call] = None

    @contextmanager
    def active(self, flags: Flags = DEFAULT_FLAGS) -> Iterator[CallLog]:
        # Watching would slow down a timing, and show up in a trace.
        watching = nullcontext() if self._is_measuring else intercepting(self._watch)
        with super().active(flags) as log, watching:
            yield log

    def uses_tf32(self, call: Call) -> Labelled[bool]:
        self.add(call)
        return super().uses_tf32(call)

    def observe(self, key: str, measure: Callable[[], T]) -> Labelled[T]:
        if key not in self.figures:
            was_measuring, self._is_measuring = self._is_measuring, True
            try:
                self.figures[key] = json.loads(json.dumps(measure()))
            finally:
                self._is_measuring = was_measuring
        return Labelled(self.figures[key], self.provenance)

    def entries(self) -> Steps[dict[Call, Entry]]:
        """Trace and explain each call, on inputs made to reveal its plan."""
        calls = list(self.calls)
        entries: dict[Call, Entry] = {}
        for first in range(0, len(calls), _CALLS_PER_TRACE):
            batch = calls[first : first + _CALLS_PER_TRACE]
            for call, kernels in zip(batch, self._trace(batch), strict=True):
                yield Progress(
                    len(entries) / len(calls), f"call {len(entries) + 1:,} of {len(calls):,}"
                )
                entries[call] = self._explain(call, kernels)
        return entries

    def _watch(self, found: Recognised, natively: Callable[[], torch.Tensor]) -> torch.Tensor:
        if found.operands.input.device.type == self.torch_device.type:
            self.add(found.call)
        return natively()

    def _trace(self, calls: Sequence[Call]) -> list[tuple[str, ...]]:
        def blank(call: Call) -> Operands:
            shape, empty = call.geometry, partial(torch.empty, device=self.torch_device)
            bias = empty(shape.output_shape[1]) if call.bias else None
            operands = Operands(empty(shape.input_shape), empty(shape.weight_shape), bias)
            return call.place(operands, self.torch_device)

        def make(call: Call, operands: Operands) -> None:
            with applied(call.flags):
                call.run(operands)

        return kernel_names_of_each(self, [partial(make, call, blank(call)) for call in calls])

    def _explain(self, call: Call, kernels: tuple[str, ...]) -> Entry:
        shape = call.geometry
        draws = math.ceil(_LEAST_OUTPUTS / math.prod(shape.output_shape))
        operands = revealing_operands(call, np.random.default_rng(0), draws)
        inputs, weight, bias = call.place(operands, self.torch_device)
        with applied(call.flags):
            # A copy of each, since a slice of the stack would be aligned otherwise.
            parts = [call.run(Operands(x.clone(), weight, bias)) for x in inputs.chunk(draws)]
        if shape.op == "bmm":
            operands = operands._replace(weight=operands.weight.repeat(draws, 1, 1))
        stacked = replace(
            shape, input_shape=tuple(inputs.shape), weight_shape=tuple(operands.weight.shape)
        )
        output = np.ascontiguousarray(to_array(torch.cat(parts)))

        hunches = self._plans[kernels, shape.channels, shape.taps, call.dtype, call.bias]
        arrays = *operands.arrays(), output
        search = Search(stacked, call.format, *arrays, self.architecture, kernels)
        plan, matched = search.best(hunches)
        if matched == output.size:
            hunches[:] = list(dict.fromkeys([plan, *hunches]))[:_HUNCHES]
            return Entry(kernels, plan, plan.uses_tf32, matched, output.size)
        return Entry(kernels, plan, rounds_to_tf32(call, self.torch_device), matched, output.size)
