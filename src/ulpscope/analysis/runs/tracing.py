"""`trace`: run a model once, and keep what `diff` needs."""

import traceback
from collections.abc import Callable, Mapping
from contextlib import closing, nullcontext
from functools import partial
from itertools import chain
from typing import Any, TypeVar

import torch
from torch import nn

from ulpscope.analysis.runs.contents import Contents
from ulpscope.analysis.runs.facts import Lowered, lowered_by, module_facts
from ulpscope.analysis.runs.files import DEFAULT_BUDGET, MOST_BUDGET, ModelTrace
from ulpscope.analysis.runs.functions import as_module
from ulpscope.analysis.runs.gradients import Loss, starting_gradients
from ulpscope.analysis.runs.keeping import StoringKeeper
from ulpscope.analysis.runs.options import options_of
from ulpscope.analysis.runs.padding import real_tokens_in
from ulpscope.analysis.runs.placing import Placement, is_same_place
from ulpscope.analysis.runs.running import Inputs, Run, Setup, blamed, cuda_autocast, lost_autocast
from ulpscope.analysis.runs.sampling import Store
from ulpscope.devices.base import Device
from ulpscope.devices.catalog import open_device
from ulpscope.errors import InputError
from ulpscope.nested import tensors_in
from ulpscope.torch_internals import active_modes, is_compiled
from ulpscope.traces import flags
from ulpscope.traces.events import Trace
from ulpscope.traces.modules import following, own_work
from ulpscope.traces.values import with_tensors

T = TypeVar("T")

_LEAST_BUDGET = 10_000


def trace(
    model: Callable[..., Any],
    /,
    *inputs: Any,
    device: str | torch.device | None = None,
    backward: bool | Loss = False,
    budget: int = DEFAULT_BUDGET,
    kwargs: Mapping[str, Any] | None = None,
    **keyword_inputs: Any,
) -> ModelTrace:
    """Run `model(*inputs, **keyword_inputs)` once, and keep each module's inputs and outputs.

    The model is a module or any function. It runs where its weights are, or on `device`: "cpu",
    "cuda[:N]", "mps" or an emulated GPU such as "h100". `backward` adds gradients: pass True, or a
    function from the output to a loss. Past `budget` bytes, tensors are sampled. Keyword inputs
    with any of these names go in `kwargs`.

    Whatever the run changes, such as weights, gradients, generators and flags, is put back.
    """
    is_function = not isinstance(model, nn.Module)
    given = Inputs(inputs, {**(kwargs or {}), **keyword_inputs})
    model = as_module(model, given)
    if type(budget) not in (int, float) or not _LEAST_BUDGET <= budget <= MOST_BUDGET:
        raise InputError(f"budget must be from {_LEAST_BUDGET:,} to {MOST_BUDGET:,} bytes")
    state = chain(model.parameters(), model.buffers(), tensors_in(given))
    home = next((tensor.device for tensor in state), torch.device("cpu"))
    target = open_device(str(home if device is None else device))
    # A function may close over tensors that are not where its inputs are.
    is_elsewhere = is_function or not is_same_place(home, target.torch_device)
    moves_model = device is not None and is_elsewhere
    return trace_on(target, model, given, backward, int(budget), moves_model=moves_model)


def trace_on(
    device: Device,
    model: nn.Module,
    given: Inputs,
    backward: bool | Loss = False,
    budget: int = DEFAULT_BUDGET,
    *,
    moves_model: bool = False,
) -> ModelTrace:
    """As `trace`. Unless `moves_model`, the model must be on `device` already."""
    store, log = Store(budget), Trace(device.name, device.is_emulated)
    keeper = StoringKeeper(store, log, bool(backward))
    found, on_cpu = flags.current_flags(), flags.cpu_precisions()
    real_tokens = real_tokens_in(given.kwargs)
    # Watching single operations would turn the compiler off.
    is_watched = device.is_emulated or not any(map(is_compiled, model.modules()))
    is_intercepted = active_modes()[0] > 0  # as by `ulpscope.emulate`
    autocast_dtype = lost_autocast() if device.is_emulated else None
    setup = Setup(
        device,
        trace=log if is_watched else None,
        placement=Placement(device.torch_device, for_function=None if moves_model else Placement()),
        autocast=partial(cuda_autocast, autocast_dtype),
        draws_on=device.torch_device,
    )

    def run_once(run: Run) -> tuple[str | None, dict[str, str]]:
        """Gives the loss in words, and the key of each weight's gradient."""
        weights = {name: x for name, x in model.named_parameters() if x.requires_grad}
        if backward:
            with own_work(log):
                run.inputs = _with_tracked_input(run.inputs)
        where = f"on the {device.name}"
        with following(model, log, device.torch_device, keeper) as followed:
            output = run.call(followed, where)
        if not backward:
            return None, {}
        with own_work(log):
            ends, seeds, loss = starting_gradients(output, backward, real_tokens)
        for weight in weights.values():
            weight.grad = None
        with blamed(f"in its backward pass {where}"):
            # Reentrant checkpointing refuses to run under torch.autograd.grad.
            torch.autograd.backward(ends, seeds)
        with own_work(log):
            keeper.fill_in_gradients()
            return loss, {
                key: store.add(x.grad) for key, x in weights.items() if x.grad is not None
            }

    # The keeper lets go of the graph last, once nothing else holds any of it.
    with (
        closing(keeper),
        torch.inference_mode(False) if backward else nullcontext(),
        torch.set_grad_enabled(bool(backward)),
        setup.running((model, backward), given) as run,
        flags.cpu_precisions_applied({} if device.is_gpu else on_cpu),
    ):
        try:
            loss, gradients = run_once(run)
        except BaseException as error:
            if backward:  # the variables of the traceback's frames hold the graph too
                for each in filter(None, (error, error.__cause__)):
                    traceback.clear_frames(each.__traceback__)
            raise

    lowered: Lowered = {
        f"{name}_tf32": "bf16" if on_cpu[name] == "bf16" else "tf32" for name in on_cpu
    }
    if device.is_gpu or is_intercepted:
        lowered = lowered_by(found) if device.has_tf32 or is_intercepted else {}
    contents = Contents(
        source="estimated" if is_intercepted else log.provenance.source.value,
        device=device.name,
        environment=device.environment(),
        flags=flags.flag_words()
        | ({"cuda_autocast": f"{autocast_dtype} (assumed)"} if autocast_dtype else {}),
        options=options_of(given.kwargs),
        modules=module_facts(model, log, lowered, gradients, keeper),
        crossings=list(keeper.crossings.values()),
        wholes=store.wholes,
        real_tokens=None if real_tokens is None else store.add(real_tokens, is_input=True),
        loss=loss,
        guessed=tuple(dict.fromkeys(event.name for event in log.inexact_events)),
    )
    return ModelTrace(contents, store.values)


def _with_tracked_input(inputs: T) -> T:
    """Only the first gets a gradient: a mask that needs one would change attention's kernel."""
    tensors = [x for x in tensors_in(inputs) if not isinstance(x, nn.Parameter)]
    fresh = {id(x): x.detach() for x in tensors if x.requires_grad}
    if tensors and tensors[0].is_floating_point():
        # The model gets a copy, since it may not write to a leaf of the graph.
        fresh[id(tensors[0])] = tensors[0].detach().requires_grad_().clone()
    return with_tensors(inputs, fresh)
