"""Each row of a distribution, against NumPy on the run's own tensors."""

import math
from functools import partial

import numpy as np
import pytest
import torch
from torch.nn import functional

from ulpscope.devices.catalog import open_device
from ulpscope.lab.distribution import distribution_tables, error_rows
from ulpscope.registry import load_scenario
from ulpscope.scenarios.batch_size import block
from ulpscope.scenarios.fuzzed_conv import trials
from ulpscope.scenarios.linear_vs_conv import blocks
from ulpscope.scenarios.tf32 import operation
from ulpscope.steps import finish
from ulpscope.traces.flags import Flags

DEVICES = ["h100", pytest.param("cuda", marks=pytest.mark.gpu)]


def run(name, device, **values):
    scenario = load_scenario(name)
    params = scenario.params(**values)
    return params, finish(scenario.experiment(params, open_device(device))).tables


def on(device, function, *inputs, tf32):
    flags = Flags(conv_tf32=tf32, matmul_tf32=tf32)
    return open_device(device).run(function, *inputs, flags=flags).value


def sizes_of(values, reference, exact):
    values, reference, exact = (
        each.double().numpy().ravel() for each in (values, reference, exact)
    )
    return np.abs(values - reference) / np.sqrt(np.mean(exact**2))


def assert_counts(bars, sizes, member="output", numbers=None):
    numbers = np.arange(len(sizes)) if numbers is None else numbers
    assert bars["count"].sum() == len(sizes)
    for bar in bars.itertuples():
        inside = (sizes > bar.low) & (sizes <= bar.high) if bar.high else sizes == 0
        assert bar.count == inside.sum()
        assert sizes[numbers == getattr(bar, member)] == sizes[inside].max()


def assert_rows(tables, expected):
    assert len(tables["rows"]) == len(expected)
    for row, sizes in enumerate(expected):
        assert_counts(tables["bars"][tables["bars"]["row"] == row], sizes)
        assert tables["rows"]["total"][row] == len(sizes)
        assert tables["rows"]["typical"][row] == pytest.approx(np.sqrt(np.mean(sizes**2)))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "values", [{}, {"batch": 1, "size": 5, "bias": 2}, {"layer": "conv", "batch": 3, "seed": 4}]
)
def test_batch_size(device, values):
    params, tables = run("batch-size", device, **values)
    layer, (x, *weights) = partial(block.run_block, params), block.make_inputs(params, params.batch)
    exact = layer(x.double(), *(each.double() for each in weights))[-1][0]
    batches = sorted({1, params.batch})
    sides = [layer(x, *weights), *(on(device, layer, x[:n], *weights, tf32=True) for n in batches)]
    assert_rows(tables, [sizes_of(side[-1][0], exact, exact) for side in sides])


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("values", [{}, {"matmul_tf32": True}, {"batch": 3, "channels": 50}])
def test_linear_vs_conv(device, values):
    params, tables = run("linear-vs-conv", device, **values)
    inputs = blocks.make_inputs(params)
    exact = blocks.with_linear(*(each.double() for each in inputs))
    linear = on(device, blocks.with_linear, *inputs, tf32=params.matmul_tf32)
    conv = on(device, blocks.with_conv, *inputs, tf32=params.conv_tf32)
    pairs = (linear, exact), (conv, exact), (linear, conv)
    assert_rows(tables, [sizes_of(*pair, exact) for pair in pairs])


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "values",
    [
        {"allow_tf32": False},
        {"distribution": "large"},
        {"distribution": "integers"},
        {"distribution": "tiny", "operation": "conv", "size": 5},
    ],
)
def test_tf32(device, values):
    params, tables = run("tf32", device, **values)
    operate = functional.linear if params.operation == "matmul" else functional.conv2d
    inputs = operation.make_inputs(params)
    exact = operate(*(each.double() for each in inputs))
    formats = [(torch.float32, False), (torch.float32, params.allow_tf32)]
    formats += [(torch.float16, False), (torch.bfloat16, False)]
    sides = [
        on(device, operate, *(x.to(dtype) for x in inputs), tf32=tf32) for dtype, tf32 in formats
    ]
    assert_rows(tables, [sizes_of(side, exact, exact) for side in sides])


@pytest.mark.parametrize("device", DEVICES)
def test_fuzzed_conv(device):
    params, tables = run("fuzzed-conv", device, trials=25, first_trial=40)
    numbers, gaps, largest = np.arange(40, 65), [], []
    for number in numbers:
        trial, drawn = trials.draw_trial(params, number)
        conv = partial(functional.conv2d, stride=trial["stride"], dilation=trial["dilation"])
        inputs = drawn.inputs
        cpu = conv(*inputs).double()
        gaps.append((on(device, conv, *inputs, tf32=True) - cpu).abs().max().item())
        largest.append(cpu.abs().max().item())
    for row in (0, 1):
        own, bars = (
            tables["trials"]["tf32"].to_numpy() == row,
            tables["bars"].query(f"row == {row}"),
        )
        assert_counts(bars, np.divide(gaps, largest)[own], "trial", numbers[own])
        assert bars["failed"].sum() == (np.array(gaps)[own] >= params.atol).sum()


@pytest.mark.parametrize("name", ["batch-size", "linear-vs-conv", "tf32"])
def test_the_arrow_points_to_where_the_fix_puts_the_hill(name):
    promised = run(name, "h100", seed=3)[1]["rows"]["typical_with_fix"].dropna()
    fixed = run(name, "h100", seed=3, **load_scenario(name).fix.values)[1]["rows"]
    assert len(promised)
    assert list(promised) == pytest.approx(list(fixed["typical"][promised.index]))
    assert fixed["typical_with_fix"].isna().all()


def test_any_tensors_are_all_counted():
    exact = [0.0, math.inf, math.nan, 0.0, 0.0]
    outputs = {"odd": [0.0, math.inf, 1.0, 1e-300, 1e30], "same": exact}
    bars = distribution_tables(error_rows(outputs, exact))["bars"]
    assert bars.groupby("series")["count"].sum().to_dict() == {"odd": 5, "same": 5}
    assert bars.query("series == 'odd'")["count"].tolist() == [2, 1, 1, 1]
