"""Recognising a module whose own code computes with quantised values."""

import re
from collections.abc import Iterable, Mapping

from torch import nn

from ulpscope.analysis.runs.contents import Weight
from ulpscope.traces.events import Event

_NARROW_DTYPE = re.compile(r"u?int[1-8]|float[48]_.*|bits.*")
_PRINTED_SETTING = re.compile(r"qscheme=|zero_point=|dtype=torch\.qu?int")
_LIBRARIES = re.compile(r"torch\.ao\.nn\.(\w+\.)?(quantized|qat)\.|torchao\.")


def looks_quantised(settings: str, weights: Mapping[str, Weight]) -> bool:
    """Going only by what every version of a trace holds."""
    has_scale = any("scale" in name.lower() for name in weights)
    for name, weight in weights.items():
        # A causal mask may be stored in uint8 too, but has neither that name nor a scale.
        if _NARROW_DTYPE.fullmatch(weight.dtype) and (has_scale or "weight" in name):
            return True
        if weight.dtype == "int32" and ("qweight" in name or "packed" in name):
            return True
    return bool(_PRINTED_SETTING.search(settings))


def has_quantised_parts(module: nn.Module) -> bool:
    """Going by its class, and by those of its weights."""
    weights = [*module.parameters(recurse=False), *module.buffers(recurse=False)]
    classes = [*type(module).__mro__, *map(type, weights)]
    is_listed = any(_LIBRARIES.match(f"{each.__module__}.") for each in classes)
    return is_listed or any(weight.is_quantized for weight in weights)


def ran_quantised(events: Iterable[Event]) -> bool:
    return any(
        "quantize" in event.name
        or any(x.dtype.is_floating_point and x.dtype.itemsize == 1 for x in event.outputs)
        for event in events
    )
