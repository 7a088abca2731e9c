from dataclasses import replace

import numpy as np
import pytest
import torch

from ulpscope.arithmetic.architectures import find_core
from ulpscope.arithmetic.formats import TF32
from ulpscope.arithmetic.trees import decode
from ulpscope.devices.catalog import open_device
from ulpscope.errors import InputError
from ulpscope.recordings.recording import shipped_recording
from ulpscope.scenarios.reduction_order import LOOP_FIX, SCENARIO, TOLERANCE_FIX, revealing
from ulpscope.scenarios.reduction_order.parameters import LENGTHS, ORDERS
from ulpscope.steps import finish
from ulpscope.traces.provenance import Source


def run(preset=None, device="cpu", **values):
    device = open_device(device) if isinstance(device, str) else device
    return finish(SCENARIO.experiment(SCENARIO.params(preset, **values), device))


def h100_with(figures):
    return open_device("recording", replace(shipped_recording(), figures=figures))


def test_point_one_plus_point_two_is_what_python_prints():
    result = run("point-one")
    assert f"{0.1 + 0.2:.18f}" in result.tables["sums"]["text"].tolist()
    assert f"0.1 itself doesn't fit: it is stored as {0.1:.18f}." in result.finding
    assert result.metrics["ab_first"] == (0.1 + 0.2) + 0.3
    assert result.metrics["bc_first"] == 0.1 + (0.2 + 0.3)


@pytest.mark.parametrize(
    ("values", "words"),
    [
        ({"float64": True}, "No addition has to round"),
        ({"a": "1e8", "b": "1", "c": "1"}, "all end on the same number"),
        ({"a": "1e8", "b": "1", "c": "-1e8"}, "One order gives 0 and another gives 1,"),
    ],
)
def test_the_finding_follows_the_three_numbers(values, words):
    assert words in run(**values).finding


@pytest.mark.parametrize("text", ["inf", "nan", "3e38", "one"])
def test_a_number_that_cannot_be_summed_is_refused_by_name(text):
    with pytest.raises(InputError, match=r"^b must"):
        SCENARIO.params(b=text)


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("terms", [2, 7, 16])
def test_the_drawn_tree_ends_on_the_listed_total(order, terms):
    result = run("tree", order=order, terms=terms, data="wide")
    nodes, totals = result.tables["nodes"], result.tables["totals"].set_index("order")
    assert nodes["text"].iloc[-1] == totals.loc[ORDERS[order], "total"]
    if order != "compensated":
        assert nodes["rounding"].sum() == pytest.approx(result.metrics["error"], abs=1e-18)


def test_float64_removes_the_spread_and_leaves_the_axis_alone():
    single, double = (run("many-numbers", count=512, float64=each) for each in (False, True))
    assert single.metrics["distinct_totals"] > double.metrics["distinct_totals"] == 1
    assert single.metrics["worst_float32"] == double.metrics["worst_float32"]
    assert set(single.tables["totals"].groupby("order")["shuffles"].sum()) == {50}


@pytest.mark.parametrize(("addend", "power"), [(1, 24), (0.1, 21), (0.48, 23), (255, 32)])
def test_a_total_stalls_where_the_explanation_says(addend, power):
    result = run("stalled-total", addend=addend)
    assert result.metrics["total"] == 2**power
    assert f"2^{power}" in result.explanation[0]


def test_a_short_total_does_not_stall():
    assert "reaches exactly 2,000,000" in run("stalled-total", millions=2).finding
    assert "not stalled" in run("stalled-total", millions=1, addend=0.1).finding


@pytest.mark.parametrize("length", LENGTHS)
def test_the_h100s_sum_comes_from_its_recording(length):
    result = run("real-sum", "h100", length=length)
    assert result.provenance.source is Source.RECORDED
    assert result.metrics["proved"]


@pytest.mark.parametrize("length", LENGTHS)
def test_with_no_recording_the_emulator_gives_the_sum_that_the_h100_recorded(length):
    recorded = run("real-sum", "h100", length=length)
    emulated = run("real-sum", h100_with({}), length=length)
    assert emulated.provenance.source is Source.EMULATED
    assert emulated.metrics == recorded.metrics
    assert emulated.tables["nodes"].equals(recorded.tables["nodes"])


def test_the_sum_of_a_gpu_that_was_never_tried_is_called_an_assumption():
    result = run("real-sum", "a100")
    assert result.tables["sides"]["source"].tolist() == ["measured", "estimated"]
    assert result.metrics["proved"] is False
    assert "assumption" in result.finding


def by_each_unit(tree, rows, weights):
    tree, core = decode(tree, len(weights)), find_core("hopper", TF32)
    return [
        revealing.replay(tree, np.float32(rows), np.float32(weights), unit).tolist()
        for _, unit in revealing.candidate_units(tree, core)
    ]


def test_replay_tells_the_right_tree_from_a_wrong_one():
    rows = np.random.default_rng(0).standard_normal((64, 4), np.float32)
    a, b, c, d = rows.T
    in_sequence, in_pairs = (a + b + c + d).tolist(), ((a + b) + (c + d)).tolist()
    assert in_sequence != in_pairs
    assert by_each_unit("0 1 + 2 + 3 +", rows, [1] * 4) == [in_sequence] * 2
    assert by_each_unit("0 1 + 2 3 + +", rows, [1] * 4) == [in_pairs] * 2


def test_only_a_fused_node_keeps_the_low_bits_of_its_product():
    near_one = 1 + 2.0**-23
    assert by_each_unit("0 1 +", [[-(1 + 2.0**-22), near_one]], [1, near_one]) == [[2.0**-46], [0]]


def test_a_wide_node_is_replayed_as_a_tensor_core_step():
    assert by_each_unit("0 1 2 +3", [[1024.5, 1, 1]], [1, 1, 1]) == [[1026], [1027]]


def test_an_assumed_order_is_not_called_proved():
    result = run("real-matmul", "a100")
    assert result.metrics["widest_addition"] == 5
    assert result.metrics["proved"] is False
    assert "assumption" in result.finding


def test_a_tree_that_fails_its_replay_is_said_not_to_be_proved(monkeypatch):
    monkeypatch.setattr(revealing, "replay", lambda tree, rows, *_: np.zeros(len(rows)))
    result = run("real-sum")
    assert result.metrics["proved"] is False
    assert "could not prove" in result.finding


def test_a_gpu_with_no_fixed_order_is_reported():
    gpu = h100_with({"reduction-order/sum-tree/32": {"tree": None, "matched": 0}})
    assert "no fixed tree" in run("real-sum", gpu).finding


@pytest.mark.parametrize(
    "figure", [None, {}, {"tree": 3, "matched": 1}, {"tree": "0", "matched": 1}]
)
def test_a_damaged_recording_is_refused(figure):
    with pytest.raises(InputError, match="damaged"):
        run("real-sum", h100_with({"reduction-order/sum-tree/32": figure}))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_the_tolerance_accepts_any_three_numbers_even_where_they_cancel(dtype):
    rng = np.random.default_rng(0)
    drawn = rng.standard_normal((200, 3)) * 10.0 ** rng.integers(-12, 12, (200, 3))
    drawn[::2, 2] = -drawn[::2, 1] * (1 + 1e-4 * rng.standard_normal(100))
    for a, b, c in torch.tensor([[1e-3, 12345.678, -12345], *drawn.tolist()], dtype=dtype):
        exec(TOLERANCE_FIX.code, {"torch": torch, "a": a, "b": b, "c": c})


@pytest.mark.parametrize(("addend", "is_said"), [(0.1, True), (0.48, True), (3, False)])
def test_a_float64_total_says_that_its_addend_is_a_float32(addend, is_said):
    result = run("stalled-total", addend=addend, millions=1, float64=True)
    assert (f"really {torch.tensor(float(addend)).item():.10g}" in result.finding) is is_said


def test_the_tolerance_accepts_a_float32_rounding():
    a, b, c = torch.tensor([1, 2.0**-24, 2.0**-24])
    assert (a + b) + c != a + (b + c)
    exec(TOLERANCE_FIX.code, {"torch": torch, "a": a, "b": b, "c": c})


def test_the_loops_fix_counts_past_the_stall():
    start, step = LOOP_FIX.code.splitlines()
    names = {"losses": torch.tensor([2.0**24, 1])}
    exec(f"{start}\nfor loss in losses:\n    {step}", names)
    assert float(names["total"]) == 2**24 + 1


@pytest.mark.parametrize(("addend", "drifts"), [(0.1, True), (255, True), (1, False)])
def test_a_drift_is_explained_only_where_there_is_one(addend, drifts):
    words = " ".join(run("stalled-total", addend=addend, millions=18).explanation)
    assert ("drifts" in words) == drifts
    assert ("stored as 0.1000000015" in words) == (addend == 0.1)


def test_the_two_sums_that_a_tree_quotes_differ_by_its_error():
    result = run("tree", order="lanes", data="wide")
    assert "is -212.166098281, and this order gives -212.166107178." in result.explanation[1]
    assert result.metrics["error"] == pytest.approx(212.166098281 - 212.166107178, rel=1e-3)


def test_an_order_is_never_contrasted_with_itself():
    findings = [run("many-numbers", count=3, seed=seed).finding for seed in range(12)]
    assert any("in all five orders" in each for each in findings)
    assert all(each.count("one by one") < 2 for each in findings)


def test_the_written_sum_shows_the_addition_that_loses_the_one():
    tables = run("three-numbers").tables
    lines = tables["sums"].query("grouping == 'a + (b + c)'")
    assert lines[["label", "text"]].to_numpy().tolist()[2:4] == [
        ["= doesn't fit", "−99,999,999"],
        ["rounded to", "−100,000,000"],
    ]
    assert tables["ruler"]["place"].tolist() == [1 / 8, 0, -1, 1]


@pytest.mark.parametrize("float64", [False, True])
@pytest.mark.parametrize("a", ["1e38", "-1e-40", "0", "1/3", "1e-299", "2^24"])
def test_a_rounding_in_the_written_sum_changes_a_digit_that_can_be_seen(a, float64):
    lines = run(a=a, b="0.1", c="1/7", float64=float64).tables["sums"].reset_index(drop=True)
    for at in lines.index[lines["kind"] == "rounded"]:
        assert lines["text"][at] != lines["text"][at - 1] or lines["text"][at - 1].endswith("…")
