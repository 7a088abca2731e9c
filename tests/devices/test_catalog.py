from functools import partial

import pytest
import torch
from torch.nn import functional

from ulpscope.devices import catalog
from ulpscope.devices.real_device import RealDevice
from ulpscope.errors import InputError
from ulpscope.traces.flags import ALL_TF32, NO_TF32


@pytest.mark.parametrize(
    ("cuda", "mps", "first"), [(2, True, "cuda:0"), (0, True, "mps"), (0, False, "h100")]
)
def test_auto_is_cuda_else_mps_else_the_emulated_h100(monkeypatch, cuda, mps, first):
    monkeypatch.setattr(catalog, "usable_indices", lambda: list(range(cuda)))
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: mps)
    assert catalog.available_devices()[0] == first


@pytest.mark.parametrize(("name", "cause"), [("cuda:99", "not available"), ("tpu", "must be one")])
def test_a_bad_device_is_named(name, cause):
    with pytest.raises(InputError, match=cause):
        catalog.open_device(name)


def test_a_device_says_what_it_lacks(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "Tesla T4")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (7, 5))
    assert RealDevice(torch.device("cuda:0")).limitations == (
        "The Tesla T4 has no TF32, so allowing TF32 changes nothing.",
    )
    assert "no float64" in RealDevice(torch.device("mps")).limitations[-1]
    assert catalog.open_device("h100").limitations == ()


@pytest.mark.parametrize(
    ("gpu", "function", "shapes", "flags", "tf32"),
    [
        ("h100", functional.conv2d, [(3, 72, 15, 15), (56, 72, 3, 3)], ALL_TF32, True),
        ("h100", functional.conv2d, [(3, 72, 15, 15), (56, 72, 3, 3)], NO_TF32, False),
        (
            "h100",
            partial(functional.conv2d, groups=72),
            [(3, 72, 15, 15), (72, 1, 3, 3)],
            ALL_TF32,
            False,
        ),
        ("h100", functional.conv2d, [(1, 1, 99, 99), (1, 1, 3, 3)], ALL_TF32, False),
        ("h100", functional.linear, [(1, 999), (999, 999)], ALL_TF32, False),
        ("a100", functional.linear, [(500, 500), (500, 500)], ALL_TF32, True),
        ("v100", functional.linear, [(500, 500), (500, 500)], ALL_TF32, False),
    ],
)
def test_an_unrecorded_call_gets_a_labelled_estimate(gpu, function, shapes, flags, tf32):
    found = catalog.open_device(gpu).first_call(function, *shapes, flags=flags).used_tf32
    assert (found.value, found.provenance.source) == (tf32, "estimated")
