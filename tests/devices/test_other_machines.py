"""Hardware that is not to be had, through stand-ins that behave as PyTorch's source says."""

import subprocess

import pytest
import torch

from ulpscope.devices import cards, catalog
from ulpscope.devices.real_device import RealDevice
from ulpscope.errors import InputError
from ulpscope.ops.dot.call import DotCall

CUDA_13_KERNELS = ["sm_75", "sm_80", "sm_86", "sm_90", "sm_100", "sm_120", "compute_120"]


@pytest.fixture
def machine(monkeypatch):
    """`listed` is nvidia-smi's answer, and `seen` has each capability that PyTorch reports."""

    def set_up(listed, cuda="13.0", seen=(), current=0, hip=None):
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        monkeypatch.setattr(subprocess, "check_output", lambda *_, **__: listed)
        monkeypatch.setattr(torch.version, "cuda", cuda)
        monkeypatch.setattr(torch.version, "hip", hip)
        monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
        monkeypatch.setattr(catalog, "_real_device", lambda key: RealDevice(torch.device(key)))
        for name, stand_in in {
            "is_available": lambda: bool(seen),
            "device_count": lambda: len(seen),
            "current_device": lambda: current,
            "get_arch_list": lambda: CUDA_13_KERNELS,
            "get_device_name": lambda _: "Test GPU",
            "get_device_capability": lambda device: seen[getattr(device, "index", device)],
        }.items():
            monkeypatch.setattr(torch.cuda, name, stand_in)
        cards.nvidia_cards.cache_clear()

    yield set_up
    cards.nvidia_cards.cache_clear()


@pytest.mark.parametrize(
    ("listed", "cuda", "seen", "cause", "remedy"),
    [
        ("NVIDIA A100, 550.54.15, 8.0", "13.0", [], "needs driver 580 or later", "whl/cu126"),
        ("NVIDIA GTX 1080, 580.95, 6.1", "13.0", [(6, 1)], "a card that old", "whl/cu126"),
        ("Tesla V100, 535.1, 7.0", "13.2", [], "a card that old", "whl/cu126"),
        ("NVIDIA RTX 4070, 581.29, 8.9", None, [], "built without CUDA", "whl/cu130"),
        ("NVIDIA RTX 5090, 572.16, 12.0", None, [], "update the driver to 580", "whl/cu130"),
        ("NVIDIA RTX 3060, 470.82", "13.0", [], "update the driver to 525", "whl/cu126"),
        ("Tesla K80, 470.82, 3.7", "13.0", [], "a card that old", "No release of PyTorch"),
        ("NVIDIA H100, 580.95, 9.0", "13.0", [], "can't start CUDA", "torch.cuda.init()"),
    ],
)
def test_a_card_that_torch_cannot_use_is_named_with_its_cause_and_remedy(
    machine, make_host, listed, cuda, seen, cause, remedy
):
    machine(listed, cuda, seen)
    choice = make_host().choose()
    assert choice.device.key == "h100"
    assert all(words in choice.notice for words in (listed.split(",")[0], cause, remedy))
    assert make_host(device="h100").choose().notice is None
    with pytest.warns(UserWarning, match=cause):
        assert catalog.open_device("auto").is_emulated
    with pytest.raises(InputError, match=cause):
        catalog.open_device("cuda")


def test_a_machine_with_no_card_or_a_hidden_one_gets_no_notice(machine, monkeypatch):
    machine("")
    assert cards.why_no_cuda() is None
    machine("NVIDIA H100, 580.95, 9.0")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert cards.why_no_cuda() is None


def test_cuda_means_the_current_device_and_an_old_card_is_left_out(machine):
    machine("NVIDIA H100, 580.95, 9.0", seen=[(9, 0), (6, 1), (8, 0)], current=2)
    assert catalog.open_device("cuda").key == catalog.open_device("auto").key == "cuda:2"
    with pytest.raises(InputError, match="only cuda:0, cuda:2"):
        catalog.open_device("cuda:1")


def test_an_old_card_beside_ours_does_not_lose_the_result(machine, monkeypatch):
    def version():
        raise RuntimeError("cuDNN version 91900 is not compatible with devices with SM < 7.5.")

    machine("NVIDIA H100, 580.95, 9.0", seen=[(9, 0), (6, 1)])
    monkeypatch.setattr(torch.backends.cudnn, "version", version)
    environment = catalog.open_device("cuda").environment()
    assert (environment["cudnn"], environment["driver"]) == ("unknown", "580.95")


@pytest.mark.parametrize("has_tf32", [True, False])
def test_an_amd_gpu_has_tf32_if_its_numbers_show_it(machine, monkeypatch, has_tf32):
    run, probe = DotCall.run, DotCall.rounds_to_tf32

    def as_on_amd(call, operands):
        input, *rest = operands
        cut = (input.view(torch.int32) & ~0x1FFF).view(torch.float32)
        return run(call, (cut if has_tf32 and call.tf32 else input, *rest))

    machine("", cuda=None, seen=[(9, 4)], hip="7.0")
    monkeypatch.setattr(DotCall, "run", as_on_amd)
    monkeypatch.setattr(DotCall, "rounds_to_tf32", lambda call, _: probe(call, torch.device("cpu")))
    device = catalog.open_device("cuda")
    assert (device.has_tf32, device.architecture) == (has_tf32, None)
