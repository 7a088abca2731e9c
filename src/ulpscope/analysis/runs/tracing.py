"""`trace`: run a model once, and keep what `diff` needs."""

import copy
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import asdict
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from ulpscope.analysis.runs.contents import Contents
from ulpscope.analysis.runs.facts import Lowered, module_facts
from ulpscope.analysis.runs.files import DEFAULT_BUDGET, MOST_BUDGET, ModelTrace
from ulpscope.analysis.runs.keeping import Loss, StoringKeeper, starting_gradients
from ulpscope.analysis.runs.running import Inputs, check_model, failure, lost_autocast, placed_copy
from ulpscope.analysis.runs.sampling import Store
from ulpscope.devices.base import Device
from ulpscope.devices.catalog import open_device
from ulpscope.errors import InputError
from ulpscope.nested import tensors_in
from ulpscope.torch_internals import active_modes, is_compiled
from ulpscope.traces import flags, randomness
from ulpscope.traces.events import Trace
from ulpscope.traces.modules import following

_LEAST_BUDGET = 10_000
# Keyword inputs that mark padding, and the value that marks a real token in each.
_PADDING_MASKS = {"attention_mask": True, "src_key_padding_mask": False, "key_padding_mask": False}


def trace(
    model: nn.Module,
    /,
    *inputs: Any,
    device: str | torch.device | None = None,
    backward: bool | Loss = False,
    budget: int = DEFAULT_BUDGET,
    kwargs: Mapping[str, Any] | None = None,
    **keyword_inputs: Any,
) -> ModelTrace:
    """Run `model(*inputs, **keyword_inputs)` once, and keep each module's inputs and outputs.

    It runs where the model is, or on `device`: "cpu", "cuda[:N]", "mps" or an emulated GPU such
    as "h100". `backward` adds gradients: pass True, or a function from the output to a loss. Past
    `budget` bytes, tensors are sampled. Keyword inputs with any of these names go in `kwargs`.

    The model, its gradients, the inputs, the random state and the flags are left as they were.
    """
    check_model(model)
    if type(budget) not in (int, float) or not _LEAST_BUDGET <= budget <= MOST_BUDGET:
        raise InputError(f"budget must be from {_LEAST_BUDGET:,} to {MOST_BUDGET:,} bytes")
    given = Inputs(inputs, {**(kwargs or {}), **keyword_inputs})
    state = chain(model.parameters(), model.buffers(), tensors_in(given))
    home = next((tensor.device for tensor in state), torch.device("cpu"))
    target = open_device(str(home if device is None else device))
    if device is not None and (home.type, home.index or 0) != _place(target):
        model = placed_copy(model, target.torch_device)
    return trace_on(target, model, given, backward, int(budget))


def _place(device: Device) -> tuple[str, int]:
    return device.torch_device.type, device.torch_device.index or 0


def trace_on(
    device: Device,
    model: nn.Module,
    given: Inputs,
    backward: bool | Loss = False,
    budget: int = DEFAULT_BUDGET,
) -> ModelTrace:
    """As `trace`, for a model that is on `device` already."""
    store, run = Store(budget), Trace(device.name, device.is_emulated)
    keeper = StoringKeeper(store, run, bool(backward))
    found, on_cpu, real_tokens = flags.current_flags(), flags.cpu_precisions(), _real_tokens(given)
    # Watching single operations would turn the compiler off.
    is_watched = device.is_emulated or not any(map(is_compiled, model.modules()))
    is_intercepted = active_modes()[0] > 0  # as by `ulpscope.emulate`
    autocast_dtype = lost_autocast(device)
    loss, gradients = None, dict[int, str]()
    with ExitStack() as stack:
        stack.enter_context(randomness.preserved(device.torch_device))
        if backward:
            stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.set_grad_enabled(bool(backward)))
        stack.enter_context(_left_as_found(model))
        inputs = given.placed(device.torch_device)
        inputs, sources = _with_tracked_input(inputs) if backward else (inputs, [])
        stack.enter_context(device.active(found, run if is_watched else None))
        stack.enter_context(flags.cpu_precisions_applied({} if device.is_gpu else on_cpu))
        autocast = torch.autocast("cuda", autocast_dtype) if autocast_dtype else nullcontext()
        try:
            with autocast, following(model, run, device.torch_device, keeper) as call:
                output = call(*inputs.args, **inputs.kwargs)
            if backward:
                with run.paused():
                    ends, seeds, loss = starting_gradients(output, backward, real_tokens)
                weights = [weight for weight in model.parameters() if weight.requires_grad]
                results = torch.autograd.grad(ends, weights + sources, seeds, allow_unused=True)
                with run.paused():
                    reached = zip(weights, results, strict=False)
                    gradients = {id(x): store.add(each) for x, each in reached if each is not None}
        except InputError:
            raise
        except Exception as error:
            raise failure(f"on the {device.name}", error) from error
        finally:
            with run.paused():
                keeper.finish()

    for boundary, crossing in keeper.crossings.items():
        crossing.drew_random = run.handovers[boundary].drew_random
    lowered: Lowered = {
        f"{name}_tf32": "bf16" if on_cpu[name] == "bf16" else "tf32" for name in on_cpu
    }
    if device.is_gpu or is_intercepted:
        allowed = [name for name, is_on in asdict(found).items() if name.endswith("tf32") and is_on]
        lowered = dict.fromkeys(allowed if device.has_tf32 or is_intercepted else (), "tf32")
    contents = Contents(
        source="estimated" if is_intercepted else run.provenance.source.value,
        device=device.name,
        environment=device.environment(),
        flags=_flag_words(found, on_cpu, autocast_dtype),
        options={k: repr(v) for k, v in given.kwargs.items() if isinstance(v, int | float | str)},
        modules=module_facts(model, run, lowered, gradients),
        crossings=list(keeper.crossings.values()),
        wholes=store.wholes,
        real_tokens=None if real_tokens is None else store.add(real_tokens, is_input=True),
        loss=loss,
        guessed=tuple(dict.fromkeys(event.name for event in run.inexact_events)),
    )
    return ModelTrace(contents, store.values)


def _flag_words(
    found: flags.Flags, on_cpu: dict[str, str], assumed: torch.dtype | None
) -> dict[str, str]:
    words = {name: str(value) for name, value in asdict(found).items()}
    words |= {f"cpu_{operation}_precision": value for operation, value in on_cpu.items()}
    for kind in ("cpu", "cuda"):
        if torch.is_autocast_enabled(kind):
            words[f"{kind}_autocast"] = str(torch.get_autocast_dtype(kind))
    return words | ({"cuda_autocast": f"{assumed} (assumed)"} if assumed else {})


def _real_tokens(given: Inputs) -> Tensor | None:
    for name, marks_real in _PADDING_MASKS.items():
        mask = given.kwargs.get(name)
        if isinstance(mask, Tensor) and mask.ndim == 2:
            mask = mask.detach().cpu()
            # A mask that is added to the scores is zero on real tokens, whatever it is called.
            real = mask == 0 if (mask < 0).any() else mask.bool() == marks_real
            return None if real.all() else real
    return None


def _with_tracked_input(inputs: Inputs) -> tuple[Inputs, list[Tensor]]:
    """Only the first: a mask that needs a gradient would change attention's kernel."""
    first = next(iter(tensors_in(inputs)), None)
    if first is None or not first.is_floating_point():
        return inputs, []
    # The model gets a copy, since it may not write to a leaf of the graph.
    return copy.deepcopy(inputs, {id(first): first.requires_grad_().clone()}), [first]


@contextmanager
def _left_as_found(model: nn.Module) -> Iterator[None]:
    """The model itself runs, since a copy would double its memory and lose its compiled code."""
    with ExitStack() as undo:
        for module in model.modules():
            undo.callback(_restore_attributes, module, dict(vars(module)))
            if isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.max_norm:
                undo.callback(setattr, module.weight, "data", module.weight.data)
                module.weight.data = module.weight.data.clone()
            for name, buffer in list(module.named_buffers(recurse=False)):
                undo.callback(setattr, module, name, buffer)
                setattr(module, name, buffer.clone())
        yield


def _restore_attributes(module: nn.Module, found: dict[str, Any]) -> None:
    vars(module).clear()
    vars(module).update(found)
