"""What decides a device's numbers on this machine, as tables for the Environment page."""

import os
import platform
from dataclasses import asdict, dataclass
from importlib.metadata import version

import torch

from ulpscope import __version__
from ulpscope.devices.real_device import TF32_PROBES
from ulpscope.lab import Device, Labelled
from ulpscope.traces.flags import ALL_TF32, NO_TF32, current_flags

# Only these are ever shown: the rest of the environment may hold secrets.
VARIABLES = {
    "NVIDIA_TF32_OVERRIDE": "0 forbids TF32 in NVIDIA's libraries, whatever PyTorch's flags say",
    "TORCH_ALLOW_TF32_CUBLAS_OVERRIDE": "1 turns on TF32 for matmuls when PyTorch starts",
    "CUBLAS_WORKSPACE_CONFIG": "Fixes cuBLAS's workspace, which can change its kernels",
    "TORCH_BLAS_PREFER_CUBLASLT": "1 sends matmuls to cuBLASLt",
    "TORCH_CUDNN_V8_API_DISABLED": "1 uses cuDNN's older way of choosing kernels",
    "CUDA_VISIBLE_DEVICES": "Which GPUs this process sees",
    "ATEN_CPU_CAPABILITY": "Which vector instructions the CPU's kernels use",
    "OMP_NUM_THREADS": "How many threads share the CPU's sums",
}
FLAG_NAMES = {
    "conv_tf32": "TF32 allowed in convolutions",
    "matmul_tf32": "TF32 allowed in matmuls",
    "rnn_tf32": "TF32 allowed in RNNs",
    "reduced_precision_reduction": "FP16 and BF16 matmuls may add in reduced precision",
    "deterministic": "Deterministic algorithms only",
    "cudnn": "cuDNN enabled",
    "cudnn_benchmark": "cuDNN picks kernels by timing them",
}
_DEVICE_FACTS = {"torch": "PyTorch", "cuda": "CUDA", "cudnn": "cuDNN", "cpu": "Processor"}
_LIBRARIES = ("numpy", "numba", "pandas", "streamlit", "altair")


@dataclass(frozen=True)
class Probe:
    operation: str
    allowed_by_default: bool
    when_allowed: Labelled[bool]
    when_forbidden: Labelled[bool]

    @property
    def by_default(self) -> bool:
        return (self.when_allowed if self.allowed_by_default else self.when_forbidden).value


@dataclass(frozen=True)
class Survey:
    probes: tuple[Probe, ...]
    device: dict[str, str]
    libraries: dict[str, str]
    flags: dict[str, bool]
    variables: dict[str, str | None]


def survey(device: Device) -> Survey:
    flags = current_flags()
    probes = tuple(
        Probe(
            operation,
            flags.conv_tf32 if operation == "Conv" else flags.matmul_tf32,
            *(device.first_call(*probe, flags=each).used_tf32 for each in (ALL_TF32, NO_TF32)),
        )
        for operation, probe in TF32_PROBES.items()
    )
    libraries = {
        "ulpscope": __version__,
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        **{name: version(name) for name in _LIBRARIES},
    }
    variables = {name: os.environ.get(name) for name in VARIABLES}
    facts = in_words(device.environment() | _hardware(device))
    return Survey(probes, facts, libraries, asdict(flags), variables)


def in_words(environment: dict[str, str]) -> dict[str, str]:
    """As in "cuDNN when recorded: 9.19.0", for "recorded_cudnn: 91900"."""
    facts = {}
    for key, value in environment.items():
        name = key.removeprefix("recorded_")
        if name == "cudnn" and value.isdecimal() and len(value) in (4, 5):
            value = f"{value[0]}.{int(value[1:-2])}.{int(value[-2:])}"
        label = _DEVICE_FACTS.get(name, name.replace("_", " ").capitalize())
        facts[label if name == key else f"{label} when recorded"] = value
    return facts


def _hardware(device: Device) -> dict[str, str]:
    if device.torch_device.type != "cuda":
        return {}
    major, minor = torch.cuda.get_device_capability(device.torch_device)
    free, total = torch.cuda.mem_get_info(device.torch_device)
    return {
        "compute capability": f"{major}.{minor}",
        "memory": f"{free / 2**30:.1f} GiB free of {total / 2**30:.1f} GiB",
        "held by ulpscope": f"{torch.cuda.memory_reserved(device.torch_device) / 2**30:.2f} GiB",
    }
