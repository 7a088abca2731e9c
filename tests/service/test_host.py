import pytest
import torch

from ulpscope.devices.real_device import RealDevice
from ulpscope.errors import InputError
from ulpscope.lab.running import experiment_job
from ulpscope.recordings.recording import SHIPPED_PATH
from ulpscope.scenarios.environment.survey import survey
from ulpscope.scenarios.home.experiment import SCENARIO
from ulpscope.service import host as host_module
from ulpscope.service.faults import RunError
from ulpscope.steps import Progress


@pytest.fixture
def two_gpus(monkeypatch):
    """A machine whose "GPUs" compute on the CPU."""
    real_open = host_module.open_device

    def open_device(key):
        if not key.startswith("cuda"):
            return real_open(key)
        device = RealDevice(torch.device("cpu"))
        device.key, device.name, device.is_gpu = f"cuda:{int(key[5:])}", "Test GPU", True
        return device

    monkeypatch.setattr(host_module, "open_device", open_device)
    monkeypatch.setattr(
        host_module, "available_devices", lambda: ["cuda:0", "cuda:1", "h100", "cpu"]
    )


def test_a_device_is_opened_once(make_host):
    host = make_host(device="H100")
    assert host.open() is host.open("h100") is host.choose().device
    assert host.choose().notice is None


def test_a_missing_gpu_is_an_error_for_a_command_and_a_notice_for_a_visitor(make_host):
    host = make_host(device="cuda:99")
    with pytest.raises(InputError, match="cuda:99 is not available"):
        host.open()
    choice = host.choose()
    assert choice.device.key == "h100"
    assert "cuda:99 is not available" in choice.notice
    assert "Using the emulated NVIDIA H100" in choice.notice


@pytest.mark.parametrize("asked", ["tpu", "recording", "cuda:0", "cuda", "cuda:00"])
def test_a_visitor_gets_the_operators_gpu_and_no_other(make_host, two_gpus, asked):
    host = make_host(device="cuda:1")
    choice = host.choose(asked)
    assert choice.device.key == "cuda:1"
    assert choice.notice.endswith("Using the Test GPU instead.")
    assert host.offered() == ["cuda:1", "h100", "cpu"]


def test_a_gpu_that_breaks_is_withdrawn(make_host, two_gpus, monkeypatch):
    host = make_host()
    gpu = host.open()
    assert host.health() == "ok: Test GPU"

    def broken(*_, **__):
        raise RuntimeError("CUDA error: unspecified launch failure\nmore advice")

    monkeypatch.setattr(torch, "ones", broken)
    with pytest.raises(InputError, match="Test GPU is not working"):
        host.health()
    assert not host.check(gpu)
    assert "cuda:0" not in host.offered()
    choice = host.choose("cuda:0")
    assert choice.device.key == "h100"
    assert choice.notice.startswith("The Test GPU is not working: CUDA error: unspecified launch")


def test_the_operators_recording_is_the_default_device(make_host):
    host = make_host(recording=str(SHIPPED_PATH))
    assert (host.open().key, host.open("a100").key) == ("recording", "a100")


@pytest.mark.parametrize(
    ("name", "by_default"), [("h100", [True, False]), ("v100", [False] * 2), ("cpu", [False] * 2)]
)
def test_the_survey_probes_for_tf32(make_host, name, by_default, monkeypatch):
    monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", "0")
    monkeypatch.setenv("PRIVATE_NOTE", "not for visitors")
    found = survey(make_host().open(name))
    assert [probe.by_default for probe in found.probes] == by_default
    assert found.variables["NVIDIA_TF32_OVERRIDE"] == "0"
    assert "not for visitors" not in repr(found)


@pytest.mark.gpu
def test_the_survey_finds_tf32_on_the_real_gpu(make_host):
    device = make_host().open("cuda")
    found = survey(device)
    print(found.device, found.probes)
    assert [probe.when_allowed.value for probe in found.probes] == [device.has_tf32] * 2
    assert not any(probe.when_forbidden.value for probe in found.probes)


@pytest.mark.gpu
def test_the_real_gpu_recovers_from_running_out_of_its_share(make_host):
    chunk = 256 * 2**20
    total = torch.cuda.get_device_properties(0).total_memory
    torch.cuda.empty_cache()
    share = (torch.cuda.memory_reserved() + 8 * chunk) / total
    host = make_host(device="cuda", gpu_memory=share)
    try:
        device = host.open()
        _, work = experiment_job(SCENARIO, SCENARIO.params(), device)
        before = host.worker.run(None, work)
        reserved = torch.cuda.memory_reserved()

        def greedy():
            held = []
            for _ in range(16):
                held.append(torch.empty(chunk, dtype=torch.uint8, device="cuda"))
                yield Progress(0, "")

        with pytest.raises(RunError, match="ran out of memory") as failure:
            host.worker.run(None, greedy)
        after = torch.cuda.memory_reserved()
        print(f"{failure.value} Reserved: {reserved / 2**20} MiB before, {after / 2**20} MiB after")
        assert after <= reserved
        assert host.check(device)
        assert host.worker.run(None, work).metrics == before.metrics
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
