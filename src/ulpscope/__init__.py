"""See why PyTorch gives different numbers on CPU and GPU.

The names in `__all__` are the whole public interface. Every submodule is private.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from ulpscope.errors import InputError

if TYPE_CHECKING:
    from ulpscope.analysis.compare import compare
    from ulpscope.analysis.diagnose import diagnose
    from ulpscope.analysis.diff import diff, trace
    from ulpscope.analysis.explain import explain
    from ulpscope.analysis.noise import noise
    from ulpscope.analysis.record import record
    from ulpscope.devices.emulate import emulate
    from ulpscope.devices.virtual_gpu import virtual_gpu
    from ulpscope.invariance import batch_invariant
    from ulpscope.ops.dot.mma import mma
    from ulpscope.scenarios.your_model.catalog import scenario

__version__ = "0.6.0"
__all__ = [
    "InputError",
    "batch_invariant",
    "compare",
    "diagnose",
    "diff",
    "emulate",
    "explain",
    "mma",
    "noise",
    "record",
    "scenario",
    "trace",
    "virtual_gpu",
]

# Loaded on first use, so that `ulpscope --help` does not wait for torch.
_HOMES = {
    "batch_invariant": "invariance",
    "compare": "analysis.compare",
    "diagnose": "analysis.diagnose",
    "diff": "analysis.diff",
    "emulate": "devices.emulate",
    "explain": "analysis.explain",
    "mma": "ops.dot.mma",
    "noise": "analysis.noise",
    "record": "analysis.record",
    "scenario": "scenarios.your_model.catalog",
    "trace": "analysis.diff",
    "virtual_gpu": "devices.virtual_gpu",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'ulpscope' has no attribute {name!r}")
    return getattr(import_module(f"ulpscope.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
