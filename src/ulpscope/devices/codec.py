"""Calls and plans as a recording's JSON. Reading checks every value and raises ValueError."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, TypeVar, get_args

from ulpscope.arithmetic.architectures import TENSOR_CORES, TensorCore, find_core
from ulpscope.arithmetic.formats import Rounding
from ulpscope.arithmetic.geometry import Geometry, Operation
from ulpscope.arithmetic.plans import BiasPlace, Join, Plan, Split, Stored
from ulpscope.arithmetic.replay import DTYPES
from ulpscope.arithmetic.schedule import MAX_DEPTH
from ulpscope.devices.calls import LAYOUTS, Call

T = TypeVar("T")


def _core_name(core: TensorCore) -> str:
    is_whole = core == find_core(core.architecture, core.format)
    return f"{core.architecture} {core.format.name}{'' if is_whole else f' k{core.block}'}"


_CORES = {_core_name(core): core for core in TENSOR_CORES}
_OPTIONS = {"s": "stride", "p": "padding", "d": "dilation", "g": "groups", "o": "output_padding"}
_USUAL = Geometry("conv2d", (), ())
_SHAPES = re.compile(r"[0-9x]+ [0-9x]+( [spdo]\d+(x\d+)?| g\d+)*")
_MOST_LANES = 1 << 16


def typed(value: object, kind: type[T], name: str) -> T:
    if type(value) is not kind:
        raise ValueError(f"{name} should be of type {kind.__name__}, not {value!r:.40}")
    return value


def whole(value: object, name: str, low: int = 1, high: int = 2**40) -> int:
    if not low <= (number := typed(value, int, name)) <= high:
        raise ValueError(f"{name} should be from {low} to {high}, not {number!r:.40}")
    return number


def one_of(value: Any, options: Sequence[T], name: str) -> T:
    if value not in options:
        raise ValueError(f"{name} can't be {value!r:.40}")
    return options[options.index(value)]


def encode_call(call: Call) -> dict[str, Any]:
    """All but its shapes."""
    return {
        "op": call.geometry.op,
        "dtype": call.dtype,
        "tf32_allowed": call.tf32,
        "bias": call.bias,
        "layout": call.layout,
    }


def encode_shapes(geometry: Geometry) -> str:
    """Input, weight, then what is not the default: "1x3x224x224 64x3x7x7 s2 p3"."""
    words = ["x".join(map(str, shape)) for shape in (geometry.input_shape, geometry.weight_shape)]
    for letter, name in _OPTIONS.items():
        if (value := getattr(geometry, name)) != getattr(_USUAL, name):
            numbers = [value] if name == "groups" else dict.fromkeys(value)
            words.append(letter + "x".join(map(str, numbers)))
    return " ".join(words)


def encode_plan(plan: Plan) -> dict[str, Any]:
    """What differs from one plain multiply-add chain."""
    fields = {
        "core": plan.core and _core_name(plan.core),
        "rounding": plan.uses_tf32 and plan.rounding,
        "channel_tile": plan.channel_tile > 1 and plan.channel_tile,
        "interleave": plan.interleave > 1 and plan.interleave,
        "splits": [[split.run, split.lanes, split.join] for split in plan.splits],
        "short_tile_first": plan.short_tile_first,
        "stored": plan.stored,
        "bias": plan.bias,
    }
    return {name: value for name, value in fields.items() if value}


def decode_group(group: dict[str, Any]) -> Iterator[tuple[Call, Plan, Any]]:
    """Each call of a group, with its plan and the value stored under its shapes."""
    op = one_of(group["op"], get_args(Operation), "op")
    dtype = one_of(group["dtype"], list(DTYPES), "dtype")
    tf32 = typed(group["tf32_allowed"], bool, "tf32_allowed")
    bias = typed(group["bias"], bool, "bias")
    layout = one_of(group["layout"], LAYOUTS, "layout")
    general = _decode_plan(typed(group["plan"], dict, "plan"))
    if general.core and general.core.format.name != ("tf32" if dtype == "fp32" else dtype):
        raise ValueError(f"a {dtype} call can't run on a {general.core.format.name} core")
    plans: dict[tuple[int, int], Plan] = {}
    for text, value in typed(group["shapes"], dict, "shapes").items():
        geometry = _decode_shapes(op, text)
        sizes = geometry.channels, geometry.taps
        if sizes not in plans:
            plans[sizes] = _fitted(general, *sizes)
        yield Call(geometry, dtype, tf32, bias, layout), plans[sizes], value


def _decode_shapes(op: Operation, text: str) -> Geometry:
    if not _SHAPES.fullmatch(text):
        raise ValueError(f"the shapes {text!r:.60} can't be read")
    input, weight, *words = text.split()
    options: dict[str, Any] = {}
    for word in words:
        first, *rest = map(int, word[1:].split("x"))
        options[_OPTIONS[word[0]]] = first if word[0] == "g" else (first, *(rest or [first]))
    shapes = tuple(map(int, input.split("x"))), tuple(map(int, weight.split("x")))
    geometry = Geometry(op, *shapes, **options)
    if fault := geometry.fault():
        raise ValueError(fault)
    return geometry


def _decode_plan(fields: dict[str, Any]) -> Plan:
    splits = typed(fields.get("splits", []), list, "splits")
    whole(len(splits), "the number of splits", 0, MAX_DEPTH)
    return Plan(
        channels=1,
        core=_CORES.get(one_of(fields.get("core"), (None, *_CORES), "core") or ""),
        rounding=one_of(fields.get("rounding", "even"), get_args(Rounding), "rounding"),
        channel_tile=whole(fields.get("channel_tile", 1), "channel_tile"),
        interleave=whole(
            fields.get("interleave", 1), "interleave", 1, 8 if "core" in fields else 1
        ),
        splits=tuple(
            Split(
                whole(run, "a run"),
                whole(lanes, "lanes", 0, _MOST_LANES),
                one_of(join, get_args(Join), "join"),
            )
            for run, lanes, join in splits
        ),
        short_tile_first=whole(fields.get("short_tile_first", 0), "short_tile_first", 0),
        stored=one_of(fields.get("stored"), (None, *get_args(Stored)), "stored"),
        bias=one_of(fields.get("bias"), (None, *get_args(BiasPlace)), "bias"),
    )


def _fitted(general: Plan, channels: int, taps: int) -> Plan:
    plan = replace(general, channels=channels, taps=taps)
    # Padding and partial sums both take memory, which a damaged file must not exhaust.
    whole(plan.channel_tile, "channel_tile", 1, 2 * channels + 64)
    whole(plan.chains, "the number of partial sums", 1, 4 * plan.terms + 1024)
    return plan
