"""The compiled emulator against the readable reference."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
import torch

from tests.arithmetic.values import KINDS, bits, draw
from ulpscope.arithmetic.architectures import TENSOR_CORES, find_core
from ulpscope.arithmetic.formats import FP16, TF32, round_to
from ulpscope.arithmetic.plans import Plan, Split
from ulpscope.arithmetic.reference import fused_multiply_add, trace_step
from ulpscope.arithmetic.scalar import chain_sums, unit_of
from ulpscope.arithmetic.schedule import PADDING, schedule_of
from ulpscope.ops.dot.call import DotCall, DotOperands
from ulpscope.ops.dot.geometry import Bmm, Conv2d, ConvTranspose2d, Linear

HOPPER = find_core("hopper", TF32)
UNITS = [(None, "even"), *((core, "even") for core in TENSOR_CORES)]
UNITS += [(HOPPER, "away"), (HOPPER, "truncate")]


def by_reference(a, b, total, core, rounding):
    if core is None:
        for x, y in zip(a, b, strict=True):
            total = fused_multiply_add(x, y, total)
        return total
    a, b = (round_to(each, core.format, rounding) for each in (a, b))
    for at in range(0, len(a), core.block):
        total = trace_step(a[at : at + core.block], b[at : at + core.block], total, core).result
    return total


def linear(plan, input, weight, bias=None, **options):
    return Linear(input.shape, weight.shape).replay(plan, input, weight, bias, **options)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("core", "rounding"), UNITS)
def test_both_compiled_paths_give_the_references_bits(core, rounding, kind):
    rng, terms = np.random.default_rng(0), 37
    input, weight, start = draw(kind, rng, 6, terms), draw(kind, rng, 7, terms), draw(kind, rng, 7)
    if kind in ("subnormal", "huge"):
        with np.errstate(over="ignore"):
            start = start * np.abs(start)
    if core and core.format == FP16 and kind in ("subnormal", "huge"):
        input, weight = (np.ldexp(x, 52 if kind == "subnormal" else -51) for x in (input, weight))
    if core and core.format != TF32:
        input, weight = round_to(input, core.format), round_to(weight, core.format)
    plan, unit = Plan(terms, core=core, rounding=rounding, bias="first"), unit_of(core, rounding)
    order, bounds, _ = schedule_of(plan, unit.block)

    columns = list(zip(weight, start, strict=True))
    wanted = [[by_reference(a, b, c, core, rounding) for b, c in columns] for a in input]
    scalar = [[chain_sums(a, b, c, unit, order, bounds)[0] for b, c in columns] for a in input]
    assert bits(linear(plan, input, weight, start)) == bits(wanted)
    assert bits(scalar) == bits(wanted)


@pytest.mark.parametrize("core", TENSOR_CORES)
def test_the_largest_significands_do_not_overflow_a_step(core):
    largest = np.full((1, 64), 2 - core.format.epsilon, np.float32)
    wanted = by_reference(largest[0], largest[0], 0.0, core, "even")
    assert linear(Plan(64, core=core), largest, largest).item() == wanted


@pytest.mark.parametrize(
    ("split", "parts", "join"),
    [
        (Split(3), [[0, 1, 2], [3, 4, 5], [6, 7]], lambda a, b, c: a + b + c),
        (Split(2, 2), [[0, 1, 4, 5], [2, 3, 6, 7]], lambda a, b: a + b),
        (
            Split(2, 0, "pairs"),
            [[0, 1], [2, 3], [4, 5], [6, 7]],
            lambda a, b, c, d: a + b + (c + d),
        ),
        (
            Split(1, 4, "halves"),
            [[0, 4], [1, 5], [2, 6], [3, 7]],
            lambda a, b, c, d: a + c + (b + d),
        ),
    ],
)
def test_a_split_deals_and_joins_as_it_says(split, parts, join):
    input, weight = draw("wide", np.random.default_rng(1), 2, 40, 8)
    sums = [linear(Plan(len(part)), input[:, part], weight[:, part]) for part in parts]
    assert bits(linear(Plan(8, splits=(split,)), input, weight)) == bits(join(*sums))


def test_the_order_of_a_convs_terms():
    def order(**choices):
        return schedule_of(Plan(3, 2, **choices), 1).order.tolist()

    assert order() == [0, 1, 2, 3, 4, 5]
    assert order(channel_tile=3) == [0, 2, 4, 1, 3, 5]
    assert order(channel_tile=2) == [0, 2, 1, 3, 4, PADDING, 5, PADDING]
    short_first = schedule_of(Plan(10, short_tile_first=8), 4).order.tolist()
    assert short_first == [0, 1, PADDING, PADDING, *range(2, 10)]


@pytest.mark.parametrize("place", ["last", "rounded"])
def test_a_half_precision_output_is_rounded_where_the_plan_says(place):
    half = partial(round_to, format=FP16)
    input, weight, bias = half(draw("ordinary", np.random.default_rng(2), 3, 32, 32))
    core = find_core("ampere", FP16)
    wide = linear(Plan(32, core=core), input, weight)
    wanted = half((half(wide) if place == "rounded" else wide) + bias[0])
    found = linear(Plan(32, core=core, bias=place), input, weight, bias[0], dtype=FP16)
    assert bits(found) == bits(wanted)


@pytest.mark.parametrize(
    "geometry",
    [
        Linear((130, 9), (67, 9)),
        Linear((1, 9), (1, 9)),
        Bmm((3, 70, 5), (3, 2, 5)),
        Conv2d((2, 6, 11, 9), (4, 3, 3, 2), (2, 1), (1, 2), (1, 3), 2),
        Conv2d((1, 5, 4, 4), (5, 1, 3, 3), padding=(4, 4), groups=5),
        ConvTranspose2d((2, 6, 4, 3), (6, 2, 3, 2), (3, 2), (2, 0), (2, 1), 3, (1, 1)),
    ],
    ids=str,
)
@pytest.mark.parametrize("core", [None, HOPPER])
def test_on_small_integers_every_plan_agrees_with_torch(geometry, core):
    rng, call = np.random.default_rng(3), DotCall(geometry, bias=geometry.op != "bmm")
    shapes = [geometry.input_shape, geometry.weight_shape, *[geometry.output_shape[1]] * call.bias]
    operands = DotOperands(*(torch.from_numpy(rng.integers(-9, 9, s)).float() for s in shapes))
    plan = Plan(
        geometry.channels, geometry.taps, core, channel_tile=2, splits=(Split(4), Split(1, 2))
    )
    np.testing.assert_array_equal(call.replay(plan, operands)[0], call.run(operands)[0])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("is_transposed", [False, True])
def test_every_half_precision_weight_is_read_as_torch_reads_it(dtype, is_transposed):
    column = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype)
    weight = torch.zeros(len(column), 11, dtype=dtype)
    weight = weight.T.contiguous().T if is_transposed else weight
    weight[:, 3] = column
    call = DotCall(
        Linear((1, 11), tuple(weight.shape)), "fp16" if dtype == torch.float16 else "bf16"
    )
    (found,) = call.replay(Plan(11), DotOperands(torch.ones(1, 11, dtype=dtype), weight))
    assert bits(found[0].float()) == bits(column.float() + 0.0)


@pytest.mark.parametrize("core", [None, HOPPER])
def test_the_way_that_operands_lie_in_memory_changes_no_bit(core):
    input, weight = draw("ordinary", np.random.default_rng(5), 2, 140, 90)
    plan, unit = Plan(45, core=core), unit_of(core, "even")
    input, weight = input[:70, ::2], weight[::2, :45]
    order, bounds, _ = schedule_of(plan, unit.block)
    rows, columns = input.copy(), weight.copy()
    wanted = [
        [chain_sums(a, b, np.float32(0), unit, order, bounds)[0] for b in columns] for a in rows
    ]
    for arrange in (np.asarray, np.ascontiguousarray, np.asfortranarray):
        assert bits(linear(plan, arrange(input), arrange(weight))) == bits(wanted)


def test_threads_change_no_bit(monkeypatch):
    input, weight = draw("ordinary", np.random.default_rng(4), 2, 300, 256)

    def with_threads(count):
        monkeypatch.setattr(torch, "get_num_threads", lambda: count)
        return linear(Plan(256, core=HOPPER), input, weight).tobytes()

    alone = with_threads(1)
    with ThreadPoolExecutor(4) as callers:
        assert set(callers.map(with_threads, [3] * 4)) == {alone}


def test_a_plan_describes_itself():
    plan = Plan(576, core=HOPPER, splits=(Split(96),))
    assert str(plan) == "inputs rounded to TF32, 8 products a step, 6 slices of 96 added in order"
    assert "6 slices of up to 96" in str(Plan(512, core=HOPPER, splits=(Split(96),)))
