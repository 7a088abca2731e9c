"""Calling a marked function, once for each setting of its controls."""

from collections.abc import Mapping
from typing import Any

from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from ulpscope.analysis.runs.bystanders import Survey
from ulpscope.analysis.runs.functions import as_module
from ulpscope.analysis.runs.runner import Runner
from ulpscope.analysis.runs.running import Inputs
from ulpscope.lab import InputError, Progress, Steps, cpu_device
from ulpscope.scenarios.your_model.catalog import Entry, blamed_on
from ulpscope.scenarios.your_model.passes import Model
from ulpscope.scenarios.your_model.store import bytes_in, kept, store
from ulpscope.text import number


def built(entry: Entry, params: Any) -> Steps[Model]:
    settings = {name: entry.arguments[name][getattr(params, name)] for name in entry.controls}
    # Libraries change PyTorch's settings while they load a model, so this must not pause.
    progress = Progress(0, "Building the model")
    return kept((entry, repr(settings)), lambda: _build(entry, settings), progress, pauses=False)


def _build(entry: Entry, settings: dict[str, Any]) -> Model:
    sizes: dict[tuple[int, str], int] = {}
    total = 0

    def count(module: nn.Module, name: str, weight: nn.Parameter) -> None:
        """A new weight is counted before it is filled, and so before it takes up memory."""
        nonlocal total
        size = 0 if nn.parameter.is_lazy(weight) else weight.numel() * weight.element_size()
        total += size - sizes.get((id(module), name), 0)
        sizes[id(module), name] = size
        _require_room(total)

    with (
        blamed_on(entry.file, "The model could not be built"),
        register_module_parameter_registration_hook(count),
    ):
        returned = entry.function(**settings)
    if not (isinstance(returned, tuple | list) and len(returned) == 2 and callable(returned[0])):
        raise InputError("The function must return two things: a model, and its input.")
    function, input = returned
    given = Inputs(input if type(input) is tuple else (input,), {})
    if isinstance(input, Mapping):
        given = Inputs((), dict(input))
    module = as_module(function, given)
    runner = Runner(module, given, cpu_device(), survey=Survey(module, given))
    model = Model(entry, runner, object())
    _require_room(bytes_in(model))
    return model


def _require_room(size: int) -> None:
    if size > store().maxsize:
        raise InputError(
            f"This model asks for {number(size / 1e9)} GB or more, past the limit of "
            f"{number(store().maxsize / 1e9)} GB (ULPSCOPE_MODEL_MEMORY)."
        )
