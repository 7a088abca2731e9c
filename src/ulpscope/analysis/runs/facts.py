"""Facts about a model's modules: their weights' checksums, and the formats that they compute in."""

import re
from collections.abc import Iterable
from itertools import chain

import torch
from torch import Tensor, nn

from ulpscope.analysis.diff.gaps import coarsest, precision_of
from ulpscope.analysis.runs.contents import ModuleFacts, Weight
from ulpscope.analysis.runs.keeping import stored_name
from ulpscope.analysis.runs.sampling import checksum, plain
from ulpscope.analysis.verdicts import Precision
from ulpscope.torch_internals import COMPILED_PART, AnyDropout, is_compiled, is_scripted
from ulpscope.traces.events import Event, Trace
from ulpscope.traces.flags import flag_behind

# The flags that let this device round float32 inputs, and the format that each rounds them to.
Lowered = dict[str, Precision]

_SAMPLE = 4096
_NARROWER = (torch.float32, torch.float16, torch.bfloat16)


def module_facts(
    model: nn.Module, trace: Trace, lowered: Lowered, gradients: dict[int, str]
) -> dict[str, ModuleFacts]:
    """`gradients` has the key of each weight's gradient, by the weight's id."""
    events: dict[str, list[Event]] = {}
    for event in trace.events:
        events.setdefault(stored_name(event.module or ""), []).append(event)
    tensors = {id(each): each for each in chain(model.parameters(), model.buffers())}
    described = {key: _weight(each, gradients.get(key)) for key, each in tensors.items()}

    facts: dict[str, ModuleFacts] = {}
    for path, module in model.named_modules():
        name = stored_name(path)
        own = chain(module.named_parameters(recurse=False), module.named_buffers(recurse=False))
        is_closed = is_compiled(module) or is_scripted(module) or path.endswith(COMPILED_PART)
        if trace.events and not is_closed:
            precision = coarsest(_formats_used(events.get(name, []), lowered))
        else:
            precision = coarsest(_formats_possible(module, lowered, is_closed))
        leaves = sum(not any(each.children()) for each in module.modules()) if is_closed else 0
        # What torch.compile wraps comes second, and takes its wrapper's place.
        facts[name] = ModuleFacts(
            kind=type(module).__name__,
            settings=_settings(module),
            training=module.training,
            precision=precision,
            weights={key: described[id(tensor)] for key, tensor in own},
            hidden_layers=leaves,
        )
    return facts


def _settings(module: nn.Module) -> str:
    """Those that can change its values."""
    if isinstance(module, AnyDropout) and not module.training:
        return ""
    return re.sub(r"(, )?inplace=\w+", "", " ".join(module.extra_repr().split()))[:200]


def _weight(tensor: Tensor, gradient: str | None) -> Weight:
    values = plain(tensor)
    rounded = {}
    if values.is_floating_point():
        sample = values.view(-1)[:: values.numel() // _SAMPLE | 1].contiguous()
        rounded = {_name(dtype): checksum(sample.to(dtype)) for dtype in _NARROWER}
    shape, dtype = tuple(values.shape), _name(values.dtype)
    return Weight(shape, dtype, checksum(values), rounded, tensor.requires_grad, gradient)


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _formats_used(events: list[Event], lowered: Lowered) -> Iterable[Precision]:
    for event in events:
        dtypes = {each.dtype for each in event.outputs}
        yield from map(precision_of, dtypes)
        if torch.float32 in dtypes and (flag := flag_behind(event.name)) in lowered:
            yield lowered[flag]


def _formats_possible(module: nn.Module, lowered: Lowered, is_closed: bool) -> Iterable[Precision]:
    """Where the operations were not seen, going by the weights, the flags and autocast."""
    parts = list(module.modules()) if is_closed else [module]
    for part in parts:
        for weight in part.parameters(recurse=False):
            yield precision_of(weight.dtype)
            if torch.is_autocast_enabled(weight.device.type):
                yield precision_of(torch.get_autocast_dtype(weight.device.type))
            if weight.ndim > 2:
                yield lowered.get("conv_tf32", "fp64")
        if isinstance(part, nn.RNNBase):
            yield lowered.get("rnn_tf32", "fp64")
        yield lowered.get("matmul_tf32", "fp64")
