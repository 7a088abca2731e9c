from functools import partial

import numpy as np
import pytest
import torch

from ulpscope.analysis.dissection import dissect
from ulpscope.devices.catalog import open_device
from ulpscope.errors import InputError
from ulpscope.lab.draws import normal
from ulpscope.traces.flags import ALL_TF32, NO_TF32


def inspected(device, flags):
    rng = np.random.default_rng(0)
    inputs = normal(rng, 2, 64, 16, 16), normal(rng, 64, 64, 3, 3)
    conv = partial(torch.conv2d, padding=1)
    (event,) = open_device(device).run(conv, *inputs, flags=flags, tensors=True).trace.calls
    return event, torch.conv2d(*(each.double() for each in inputs), padding=1)


@pytest.mark.parametrize(("flags", "steps"), [(ALL_TF32, 72), (NO_TF32, 576)])
def test_an_outputs_error_is_split_between_its_inputs_and_its_sum(flags, steps):
    event, exact = inspected("h100", flags)
    followed = dissect(event, 1000)

    assert sorted(followed.terms["term"]) == list(range(576))
    assert len(followed.steps) == steps
    assert followed.exact == pytest.approx(exact.ravel()[1000].item(), abs=1e-12)
    assert (abs(followed.input_rounding_error) > 1e-4) == (flags is ALL_TF32)
    assert abs(followed.accumulation_error) < 1e-4
    partial_sums = followed.steps.groupby(["slice", "lane"])["total"].last()
    assert partial_sums.sum() == pytest.approx(followed.result, abs=1e-5)


def test_only_a_recorded_call_counts_as_checked():
    recorded, estimated = (inspected(gpu, ALL_TF32)[0] for gpu in ("h100", "a100"))
    assert (recorded.source, recorded.checked) == ("emulated", (32768, 32768))
    assert any("tf32" in name for name in recorded.kernels)
    assert (estimated.source, estimated.checked) == ("estimated", None)
    with pytest.raises(InputError, match="from 0 to 32767"):
        dissect(recorded, 32768)


@pytest.mark.parametrize("name", ["h100", "cpu"])
def test_a_sum_is_followed_with_no_weight(name):
    x, device = normal(np.random.default_rng(0), 4, 2, 9, 16, 16), open_device(name)
    ran = device.run(lambda x: x.sum(2), x, tensors=True)
    device.find_plans(ran.trace)
    (event,) = ran.trace.calls
    followed = dissect(event, 300)
    assert str(event.plan).startswith("float32 additions")
    assert sorted(followed.terms["input"]) == sorted(x[0, 1, :, 2, 12].tolist())
    assert "weight" not in followed.terms
    assert followed.result == ran.value[0, 1, 2, 12]
