import pytest
import torch

from ulpscope.devices import catalog
from ulpscope.devices.calls import Call
from ulpscope.devices.real import RealDevice
from ulpscope.errors import InputError


@pytest.mark.parametrize(
    ("cuda", "mps", "first"), [(2, True, "cuda:0"), (0, True, "mps"), (0, False, "h100")]
)
def test_auto_is_cuda_else_mps_else_the_emulated_h100(monkeypatch, cuda, mps, first):
    monkeypatch.setattr(catalog, "_cuda_count", lambda: cuda)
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
        "The Tesla T4 has no TF32, so the TF32 switches change nothing.",
    )
    assert "no float64" in RealDevice(torch.device("mps")).limitations[-1]
    assert catalog.open_device("h100").limitations == ()


@pytest.mark.parametrize(
    ("gpu", "call", "tf32"),
    [
        ("h100", Call.conv2d((3, 72, 15, 15), (56, 72, 3, 3)), True),
        ("h100", Call.conv2d((3, 72, 15, 15), (56, 72, 3, 3), tf32=False), False),
        ("h100", Call.conv2d((3, 72, 15, 15), (72, 1, 3, 3), groups=72), False),
        ("h100", Call.conv2d((1, 1, 99, 99), (1, 1, 3, 3)), False),
        ("h100", Call.linear(1, 999, 999, tf32=True), False),
        ("a100", Call.linear(500, 500, 500, tf32=True), True),
        ("v100", Call.linear(500, 500, 500, tf32=True), False),
    ],
)
def test_an_unrecorded_call_gets_a_labelled_estimate(gpu, call, tf32):
    found = catalog.open_device(gpu).uses_tf32(call)
    assert (found.value, found.provenance.source) == (tf32, "estimated")
