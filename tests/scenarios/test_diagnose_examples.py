import json

import numpy as np
import pytest
import torch

from tests.analysis.explain.captured import CASES, arguments_of
from ulpscope.analysis.sides import as_side
from ulpscope.devices.catalog import open_device
from ulpscope.errors import InputError
from ulpscope.fixes import TF32_OFF
from ulpscope.readers import open_bytes
from ulpscope.scenarios.diagnose.examples import example_report, make_example
from ulpscope.scenarios.diagnose.judged import as_document, judge_sides
from ulpscope.scenarios.diagnose.layer import LayerTensors, explain_in_words
from ulpscope.storage import to_json

DEVICES = ["h100", pytest.param("cuda", marks=pytest.mark.gpu)]


def ones(*shape):
    return as_side(torch.ones(shape), "")


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("name", "verdict"),
    [
        ("tf32", "reduced-precision"),
        ("float32", "fp32-rounding"),
        ("planted-bug", "not-rounding"),
        ("overflow", "non-finite"),
    ],
)
def test_each_example_gets_the_verdict_that_it_teaches(device, name, verdict):
    made = make_example(name, open_device(device))
    document = json.loads(to_json(as_document(judge_sides(made.sides), made.provenance)))
    assert document["verdict"] == verdict
    assert document["source"] == ("emulated" if device == "h100" else "measured")


@pytest.mark.parametrize("device", DEVICES)
def test_the_example_model_is_traced_to_the_conv_that_uses_tf32(device):
    report = example_report(open_device(device))
    assert (report.first_layer, report.fix) == ("conv3", TF32_OFF)


def test_charts_get_binned_data():
    a, b = np.random.default_rng(0).standard_normal((2, 500, 500))
    judged = judge_sides([as_side(a, "a"), as_side(b, "b")])
    assert len(judged.histogram) + len(judged.gap_map) < 1300
    assert judged.histogram["count"].sum() == judged.differing == 250_000


def test_a_layer_saved_widened_is_explained_in_its_own_format():
    case = next(each for each in CASES if each["dtype"] == "float16")
    given = arguments_of(case)
    sides = {n: as_side(x.float(), n) for n, x in given.items() if isinstance(x, torch.Tensor)}
    words = explain_in_words(sides.pop("output"), LayerTensors(**sides), 1e10)
    assert "reproduced bit for bit: FP16 inputs" in words


@pytest.mark.parametrize(
    ("output", "layer", "cause"),
    [
        (ones(1, 1), LayerTensors(ones(1, 2), ones(2)), "weight must be 2-D"),
        (ones(1, 1), LayerTensors(ones(1, 70_000), ones(1, 70_000)), "this page's limit"),
        (ones(999, 999), LayerTensors(ones(999, 9), ones(999, 9)), "ULPSCOPE_MAX_WORK"),
        (ones(1, 1), LayerTensors(as_side([[0.1]], ""), ones(1, 1)), "input must hold float32"),
        (
            open_bytes(b"[[0.1234]]", "").read(),
            LayerTensors(ones(1, 1), ones(1, 1)),
            "too few digits",
        ),
        (ones(2, 2), LayerTensors(ones(1, 1), ones(1, 1)), "would give"),
    ],
)
def test_a_layer_that_cannot_be_explained_says_why(output, layer, cause):
    with pytest.raises(InputError, match=cause):
        explain_in_words(output, layer, 1e6)
