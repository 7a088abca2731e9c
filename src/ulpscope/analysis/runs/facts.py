"""Facts about a model's modules: their weights' checksums, and the formats that they compute in."""

import re
from collections.abc import Iterable
from dataclasses import asdict
from itertools import chain

import torch
from torch import Tensor, nn

from ulpscope.analysis.allowance import coarsest, precision_of
from ulpscope.analysis.runs.contents import ModuleFacts, Weight
from ulpscope.analysis.runs.keeping import StoringKeeper, stored_name
from ulpscope.analysis.runs.quantisation import has_quantised_parts, looks_quantised, ran_quantised
from ulpscope.analysis.runs.sampling import checksum, is_packed, plain
from ulpscope.analysis.verdicts import Precision
from ulpscope.torch_internals import COMPILED_PART, AnyDropout, is_compiled, is_scripted
from ulpscope.traces.events import Event, Trace
from ulpscope.traces.flags import Flags, flag_behind

# The flags that let this device round float32 inputs, and the format that each rounds them to.
Lowered = dict[str, Precision]

_SAMPLE = 4096  # about how many of a weight's values are rounded to each narrower dtype
_NARROWER = (torch.float32, torch.float16, torch.bfloat16)


def lowered_by(flags: Flags) -> Lowered:
    """On a GPU that has TF32."""
    return {name: "tf32" for name, is_on in asdict(flags).items() if is_on and "tf32" in name}


def module_facts(
    model: nn.Module, trace: Trace, lowered: Lowered, gradients: dict[str, str], kept: StoringKeeper
) -> dict[str, ModuleFacts]:
    """`gradients` has the key of each weight's gradient, by the weight's name."""
    events: dict[str, list[Event]] = {}
    for event in trace.events:
        events.setdefault(stored_name(event.module or ""), []).append(event)
    tensors = {id(each): each for each in chain(model.parameters(), model.buffers())}
    keys = {id(each): gradients.get(name) for name, each in model.named_parameters()}
    described = {key: _weight(each, keys.get(key)) for key, each in tensors.items()}
    operations: dict[str, int] = {}
    for call, count in kept.operations.items():
        name = stored_name(call.name)
        operations[name] = max(count, operations.get(name, 0))

    facts: dict[str, ModuleFacts] = {}
    for path, module in model.named_modules():
        name = stored_name(path)
        own = chain(module.named_parameters(recurse=False), module.named_buffers(recurse=False))
        is_opaque = is_compiled(module) or is_scripted(module) or path.endswith(COMPILED_PART)
        if trace.events and not is_opaque:
            precision = coarsest(formats_used(events.get(name, []), lowered))
        else:
            precision = coarsest(_formats_possible(module, lowered, is_opaque))
        leaves = sum(not any(each.children()) for each in module.modules()) if is_opaque else 0
        settings, weights = _settings(module), {key: described[id(x)] for key, x in own}
        is_quantised = (
            looks_quantised(settings, weights)
            or any(map(has_quantised_parts, module.modules() if is_opaque else [module]))
            or ran_quantised(events.get(name, []))
            or name in kept.making_quantised
        )
        # A compiled module has the same name as its wrapper, and replaces the wrapper's entry.
        facts[name] = ModuleFacts(
            kind=type(module).__name__,
            settings=settings,
            training=module.training,
            precision=precision,
            weights=weights,
            hidden_layers=leaves,
            is_quantised=is_quantised,
            operations=operations.get(name, 0),
        )
    return facts


def _settings(module: nn.Module) -> str:
    """Its printed settings, without those that can't change its values."""
    if isinstance(module, AnyDropout) and not module.training:
        return ""
    return re.sub(r"(, )?inplace=\w+", "", " ".join(module.extra_repr().split()))[:200]


def _weight(tensor: Tensor, gradient: str | None) -> Weight:
    values = plain(tensor)
    shape, rounded = tuple(values.shape), {}
    if values.is_floating_point():
        sample = values.view(-1)[:: values.numel() // _SAMPLE | 1].contiguous()
        rounded = {_name(dtype): checksum(sample.to(dtype)) for dtype in _NARROWER}
    dtype = _name(tensor.dtype if is_packed(tensor.dtype) else values.dtype)
    return Weight(shape, dtype, checksum(values), rounded, tensor.requires_grad, gradient)


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def formats_used(events: list[Event], lowered: Lowered) -> Iterable[Precision]:
    for event in events:
        dtypes = {each.dtype for each in event.outputs if not is_packed(each.dtype)}
        yield from map(precision_of, dtypes)
        # An emulated recurrent layer is noted by its name alone, with no outputs.
        if (torch.float32 in dtypes or not dtypes) and (flag := flag_behind(event.name)) in lowered:
            yield lowered[flag]


def _formats_possible(module: nn.Module, lowered: Lowered, is_opaque: bool) -> Iterable[Precision]:
    """Where the operations were not seen, going by the weights, the flags and autocast."""
    parts = list(module.modules()) if is_opaque else [module]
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
