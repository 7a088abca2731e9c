from functools import partial

import numpy as np
import pytest
import torch

from ulpscope.analysis.dissection import dissect
from ulpscope.analysis.inspection import inspect_calls
from ulpscope.analysis.workload import Workload
from ulpscope.devices.catalog import open_device
from ulpscope.devices.flags import ALL_TF32, NO_TF32
from ulpscope.errors import InputError
from ulpscope.scenarios.draws import normal


def inspected(device, flags):
    rng = np.random.default_rng(0)
    inputs = normal(rng, 2, 64, 16, 16), normal(rng, 64, 64, 3, 3)
    workload = Workload("conv", partial(torch.conv2d, padding=1), inputs, flags)
    (inspection,) = inspect_calls(open_device(device), workload)
    return inspection, torch.conv2d(*(each.double() for each in inputs), padding=1)


@pytest.mark.parametrize(("flags", "steps"), [(ALL_TF32, 72), (NO_TF32, 576)])
def test_an_outputs_error_is_split_between_its_inputs_and_its_sum(flags, steps):
    inspection, exact = inspected("h100", flags)
    followed = dissect(inspection, 1000)

    assert sorted(followed.terms["term"]) == list(range(576))
    assert len(followed.steps) == steps
    assert followed.exact == pytest.approx(exact.ravel()[1000].item(), abs=1e-12)
    assert (abs(followed.input_rounding_error) > 1e-4) == (flags is ALL_TF32)
    assert abs(followed.accumulation_error) < 1e-4
    partial_sums = followed.steps.groupby(["slice", "lane"])["total"].last()
    assert partial_sums.sum() == pytest.approx(followed.result, abs=1e-5)


def test_only_a_recorded_call_counts_as_checked():
    recorded, estimated = (inspected(gpu, ALL_TF32)[0] for gpu in ("h100", "a100"))
    assert (recorded.provenance.source, recorded.checked) == ("emulated", (32768, 32768))
    assert any("tf32" in name for name in recorded.kernels)
    assert (estimated.provenance.source, estimated.checked) == ("estimated", None)
    with pytest.raises(InputError, match="from 0 to 32767"):
        dissect(recorded, 32768)
