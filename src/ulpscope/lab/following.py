"""Follow one output of two runs back through its layers, and account for the gap between them."""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch

from ulpscope.analysis.dissection import Dissection, dissect
from ulpscope.arithmetic.formats import TF32, Doubles, Rounding, round_to
from ulpscope.arithmetic.plans import Plan
from ulpscope.arithmetic.schedule import Indices, schedule_of
from ulpscope.devices.base import Device
from ulpscope.devices.catalog import cpu_device
from ulpscope.errors import InputError
from ulpscope.lab.layers import PADDING, Arguments, Layer, layers_behind
from ulpscope.lab.runs import Run, run_on
from ulpscope.lab.sizes import SHORT_CALL
from ulpscope.ops.dot.call import DotCall
from ulpscope.ops.tensors import to_array
from ulpscope.steps import Progress, Steps
from ulpscope.traces.events import Event, Trace
from ulpscope.traces.provenance import Provenance, Source

_MOST_PAUSES = 32  # in one sum
_TENSOR_CORE_STEP = 8  # products; pauses that far apart fall between a TF32 kernel's steps
_TERMS_AT_ONCE = 2**19  # which keeps a step short, and its memory small
_WORKING = Progress(0.5, "Following one number")


@dataclass(frozen=True)
class Sum:
    """One side's way through one sum."""

    plan: Plan | None  # None if the order is not known, and then so is `steps`
    steps: Dissection | None
    result: float
    shortening: Rounding | None  # how its inputs were rounded to TF32, if they were
    is_assumed: bool  # the plan is an estimate
    sample: tuple[float, float]  # an input and its weight, as they were given
    order: Hashable  # equal for two sums that make the same additions; None if it is not known


@dataclass(frozen=True)
class Stage:
    """Of the sums in one layer that feed the output, the one that gives the largest term."""

    name: str
    feeding: int  # how many there are
    has_products: bool
    has_bias: bool
    pauses: tuple[int, ...]  # counts of terms; the last is all of them
    exact: float
    size: float  # of its terms together, which no flag changes
    sides: tuple[Sum, ...]


@dataclass(frozen=True)
class Answer:
    """One side's output. The last four parts add up to its error."""

    name: str
    provenance: Provenance
    value: float
    from_shortening: float  # of the inputs, to TF32
    from_cutting: float  # the bits that a tensor core drops as it adds
    from_adding: float  # float32's own rounding of each addition
    from_last_function: float


@dataclass(frozen=True)
class Followed:
    index: int
    shape: tuple[int, ...]
    differing: int  # outputs, between the two sides
    is_worst: bool
    exact: float
    answers: tuple[Answer, ...]
    stages: tuple[Stage, ...]
    last_function: str  # its name, if one follows the last sum
    note: str = ""  # for the reader, if these are not the runs that they would expect


class _Side(NamedTuple):
    name: str
    provenance: Provenance
    output: torch.Tensor
    layers: list[Layer]


def follow_runs(device: Device, runs: Sequence[Run], index: int | None = None) -> Steps[Followed]:
    """Follow an output of two runs on the device, or of one run on the CPU and on the device.

    `index` is the output's flat index. If there is none, take the one with the widest gap.
    """
    places = [(device, run) for run in runs]
    if len(runs) == 1:
        names = (cpu_device(), "CPU"), (device, device.series_name)
        places = [(place, runs[0]._replace(name=name)) for place, name in names]
    sides = []
    for place, run in places:
        sides.append((yield from _side_of(place, run)))
    return (yield from _follow(sides, index))


def can_follow(event: Event) -> bool:
    return isinstance(event.call, DotCall) and event.call.dtype == "fp32"


def follow_event(
    device: Device, event: Event, index: int | None = None, name: str = ""
) -> Steps[Followed]:
    """Follow an output of one matmul or conv, from a trace of `device` that kept its tensors.

    The device's side is the event's own output. The CPU makes the same call on the same operands.
    """
    if not (isinstance(call := event.call, DotCall) and can_follow(event)):
        raise InputError("only a float32 matmul or conv can be followed")
    operands = tuple(None if each is None else each.cpu() for each in event.operands)
    on_cpu = yield from _side_of(cpu_device(), Run("CPU", lambda *x: call.run(x)[0], operands))
    used_tf32 = event.used_tf32 or device.uses_tf32(call)
    own = replace(event, operands=device.put(event.operands), used_tf32=used_tf32)
    trace = Trace(device.name, device.is_emulated, events=[own])
    yield from _find_plans(device, trace)
    on_device = _Side(device.series_name, trace.provenance, own.results[0], [Layer(own)])
    return (yield from _follow([on_cpu, on_device], index, name))


def _side_of(device: Device, run: Run) -> Steps[_Side]:
    arguments = Arguments()

    def watched(*inputs: Any) -> Any:
        with arguments:
            return run.function(*inputs)

    yield _WORKING
    ran = run_on(device, run._replace(function=watched), tensors=True)
    yield from _find_plans(device, ran.trace)
    layers = layers_behind(to_array(ran.value).ravel(), ran.trace, arguments)
    if not layers:
        raise InputError("this output can't be followed, since it is not one float32 sum's result")
    return _Side(run.name, ran.provenance, ran.value, layers)


def _find_plans(device: Device, trace: Trace) -> Steps[None]:
    shapes = (each.call.geometry for each in trace.calls if isinstance(each.call, DotCall))
    # The search for a real device's order replays the whole call many times.
    if sum(shape.multiply_adds for shape in shapes) <= SHORT_CALL[1]:
        yield _WORKING
        device.find_plans(trace)


def _follow(sides: Sequence[_Side], index: int | None, name: str = "") -> Steps[Followed]:
    outputs = [to_array(side.output).ravel() for side in sides]
    is_finite = np.isfinite(outputs[0]) & np.isfinite(outputs[1])
    if not is_finite.any():
        raise InputError("every output here is infinite or NaN, so none can be followed")
    gaps = np.abs(np.subtract(*np.where(is_finite, outputs, 0), dtype=np.float64))
    if index is None or not (0 <= index < gaps.size and is_finite[index]):
        index = int(np.where(is_finite, gaps, -1).argmax())

    answers, cones = [], []
    depth = min(len(side.layers) for side in sides)
    for side, output in zip(sides, outputs, strict=True):
        cones.append(cone := _Cone(side.layers[-depth:], index))
        exact, shortened, cut = yield from cone.evaluate()
        last = side.layers[-1]
        added = last.passed_on(last.sums[[index]])[0]
        parts = shortened - exact, cut - shortened, added - cut, output[index] - added
        answers.append(Answer(side.name, side.provenance, float(output[index]), *map(float, parts)))
    yield _WORKING
    return Followed(
        index,
        tuple(sides[-1].output.shape),
        int(np.count_nonzero(gaps)),
        bool(gaps[index] == gaps.max()),
        exact,
        tuple(answers),
        _stages(cones, index, [name] if name else _layer_names(cones)),
        " and ".join(function for function, _ in last.functions),
    )


def _layer_names(cones: Sequence["_Cone"]) -> list[str]:
    """Each layer's kind, if that is the same on both sides and tells the layers apart."""
    first, second = ([layer.kind for layer in cone.layers] for cone in cones)
    if first == second and len(set(first)) == len(first):
        return first
    return [f"Layer {number}" for number in range(1, len(first) + 1)]


class _Cone:
    """All the sums that feed one output, layer by layer."""

    def __init__(self, layers: Sequence[Layer], index: int) -> None:
        self.layers = layers
        self.outputs = [np.array([index])]
        for layer in layers[:0:-1]:
            self.outputs.insert(0, np.setdiff1d(layer.terms(self.outputs[0])[0], [PADDING]))
        self._passed_on: list[Doubles] = []

    def evaluate(self) -> Steps[list[float]]:
        """The output in float64: exact, with TF32's rounded inputs, and with its cut bits too."""
        for depth, (layer, outputs) in enumerate(zip(self.layers, self.outputs, strict=True)):
            pieces = math.ceil(len(outputs) * layer.terms(outputs[:1])[0].size / _TERMS_AT_ONCE)
            sums = []
            for piece in np.array_split(outputs, max(pieces, 1)):
                yield _WORKING
                places, weights, biases = terms = layer.terms(piece)
                versions = (self.wide_inputs(depth, places) * weights).sum(-1) + biases
                versions[1:] += layer.tf32_moves(piece, terms).cumsum(0)
                sums.append(versions)
            self._passed_on.append(layer.passed_on(np.concatenate(sums, 1)))
        return [float(each) for each in self._passed_on[-1][:, 0]]

    def wide_inputs(self, depth: int, places: Indices) -> Doubles:
        """All three versions of a layer's inputs, the exact one first."""
        if not depth:
            return np.stack([self.layers[0].given(places).astype(np.float64)] * 3)
        with_padding = np.pad(self._passed_on[depth - 1], ((0, 0), (1, 0)))
        return with_padding[:, np.searchsorted(self.outputs[depth - 1], places, "right")]


def _stages(cones: Sequence[_Cone], index: int, names: Sequence[str]) -> tuple[Stage, ...]:
    """The path is chosen from exact values, so it stays the same when a flag changes."""
    stages: list[Stage] = []
    for depth in reversed(range(len(cones[0].layers))):
        first = cones[0].layers[depth]
        (places,), (weights,), (bias,) = first.terms(np.array([index]))
        (other_places,), (other_weights,), _ = cones[1].layers[depth].terms(np.array([index]))
        if not (np.array_equal(places, other_places) and np.array_equal(weights, other_weights)):
            raise InputError("these two runs can't be followed together, since their sums differ")
        inputs = cones[0].wide_inputs(depth, places)[0]
        products = inputs * weights
        short = round_to(np.stack([inputs, weights]), TF32).prod(0, np.float64)
        most_moved = int(np.abs(short - products).argmax())
        pauses, sums = _pauses(len(places)), []
        for layer in (cone.layers[depth] for cone in cones):
            given, plan = layer.given(places), layer.plan
            steps = dissect(plan, (given, weights), float(bias), products, pauses) if plan else None
            is_assumed = layer.event.source is Source.ESTIMATED
            sample = float(given[most_moved]), float(weights[most_moved])
            result = float(layer.sums[index])
            order = _order_of(plan) if plan else None
            sums.append(Sum(plan, steps, result, layer.shortening, is_assumed, sample, order))
        facts = (
            len(cones[0].outputs[depth]),
            isinstance(first.event.call, DotCall),
            bool(bias),
            pauses,
        )
        exact, size = math.fsum([*products, bias]), float(np.linalg.norm(products))
        stages.insert(0, Stage(names[depth], *facts, exact, size, tuple(sums)))
        if (places == PADDING).all():  # no earlier sum feeds this one
            break
        index = int(places[np.where(places == PADDING, -1, np.abs(products)).argmax()])
    return tuple(stages)


def _order_of(plan: Plan) -> Hashable:
    block = plan.core.block if plan.core else 1
    return block, plan.bias, *(each.tobytes() for each in schedule_of.__wrapped__(plan, block))


def _pauses(terms: int) -> tuple[int, ...]:
    apart = 1
    if terms > _MOST_PAUSES:
        apart = _TENSOR_CORE_STEP * math.ceil(terms / _MOST_PAUSES / _TENSOR_CORE_STEP)
    return *range(apart, terms, apart), terms
