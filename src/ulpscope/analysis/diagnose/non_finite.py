"""Placing the first NaN or overflow, even one that never leaves its layer."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ulpscope.analysis.diagnose.layers import Layers, measure_layers
from ulpscope.analysis.diagnose.scores import error_of, is_broken, verdict_of
from ulpscope.analysis.diagnose.trials import Bench
from ulpscope.analysis.runs.runner import Runner
from ulpscope.analysis.verdicts import Conclusion, beyond_fp32, is_fault
from ulpscope.analysis.walk import layer_title
from ulpscope.nested import tensors_in
from ulpscope.traces.events import Trace
from ulpscope.traces.flags import Flags
from ulpscope.traces.modules import following


@dataclass(frozen=True)
class _Origin:
    operation: str
    dtype: str
    is_overflow: bool


def find_non_finite(bench: Bench, layers: Layers) -> Conclusion | None:
    broken = [is_broken(x, error_of(x, bench.truth)) for x in (bench.device, bench.cpu)]
    if not any(broken):
        return _hidden_overflow(bench, layers)
    runner = bench.on_device if broken[0] else bench.on_cpu
    if not broken[0]:
        layers = measure_layers(bench.on_cpu, bench.on_cpu, bench.in_float64, bench.flags)
    where = "both devices" if all(broken) else f"the {runner.device.word} alone"
    summary = f"The output has NaN or infinity on {where}."
    if not layers.breaks_in:
        return Conclusion("non-finite", summary, cause="nan")
    if (call := layers.breaks_in[0]) is None:
        return Conclusion("non-finite", f"{summary} So does the input.", cause="inputs")
    summary += f" It starts in {_title(runner.model, call.name)}"
    origin = _origin(runner, bench.flags, call.name)
    if origin and origin.is_overflow and not _origin(bench.in_float64, bench.flags, call.name):
        summary += f", where {origin.operation} overflows {origin.dtype}."
        return Conclusion("non-finite", summary, call.name, "overflow")
    summary += f", where {origin.operation} makes it from finite values." if origin else "."
    return Conclusion("non-finite", summary, call.name, "nan")


def _hidden_overflow(bench: Bench, layers: Layers) -> Conclusion | None:
    """As when a norm's sum of squares is infinite, and dividing by it gives zeros."""
    accuracy = verdict_of(bench.device, bench.truth)
    grave = [x for x in layers.rows if is_fault(x.verdict) or x.cause == "amplified"]
    if not grave or not beyond_fp32(accuracy):
        return None
    name = grave[0].name
    origin = _origin(bench.on_device, bench.flags, name)
    if not origin or not origin.is_overflow or _origin(bench.in_float64, bench.flags, name):
        return None
    summary = (
        f"In {_title(bench.on_device.model, name)}, {origin.operation} overflows {origin.dtype}. "
        "The output stays finite, but is wrong."
    )
    return Conclusion("not-rounding", summary, name, "overflow")


def _title(model: nn.Module, name: str) -> str:
    return layer_title(type(model.get_submodule(name)).__name__, name)


def _origin(runner: Runner, flags: Flags, module: str) -> _Origin | None:
    """The first operation in the module's own code that turns finite values into others."""
    found: list[_Origin] = []

    @contextmanager
    def checked(model: nn.Module, trace: Trace) -> Iterator[Callable[..., Any]]:
        place = runner.device.torch_device
        with following(model, trace, place, into_compiled=True) as call:
            yield _Checker(trace, module, found).around(call)

    runner.run(flags, checked)
    return found[0] if found else None


class _Checker(TorchFunctionMode):
    def __init__(self, trace: Trace, module: str, found: list[_Origin]) -> None:
        super().__init__()
        self._trace, self._module, self._found = trace, module, found

    def around(self, call: Callable[..., Any]) -> Callable[..., Any]:
        def checked(*args: Any, **kwargs: Any) -> Any:
            with self:
                return call(*args, **kwargs)

        return checked

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        trace, kwargs = self._trace, kwargs or {}
        is_inside = trace.open_modules and trace.open_modules[-1].name == self._module
        if trace.is_paused or self._found or not is_inside:
            return func(*args, **kwargs)
        with trace.paused():
            numbers = [x for x in (*args, *kwargs.values()) if isinstance(x, float)]
            was_finite = all(map(math.isfinite, numbers)) and _non_finite((args, kwargs)) is None
        result = func(*args, **kwargs)
        name = getattr(func, "__name__", "an operation").strip("_")
        with trace.paused():
            if was_finite and "empty" not in name and (bad := _non_finite(result)) is not None:
                dtype = str(bad.dtype).removeprefix("torch.")
                # Autocast may have made infinities of the inputs, which then add up to NaN.
                inputs = (x for x in tensors_in(args) if x.is_floating_point() and x.numel())
                too_large = any(float(x.abs().max()) > torch.finfo(bad.dtype).max for x in inputs)
                self._found.append(_Origin(name, dtype, too_large or bool(bad.isinf().any())))
        return result


def _non_finite(value: object) -> Tensor | None:
    floats = (x for x in tensors_in(value) if x.is_floating_point() and x.layout == torch.strided)
    return next((x for x in floats if x.element_size() > 1 and not x.isfinite().all()), None)
