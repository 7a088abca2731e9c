"""Calling a marked function, once for each setting of its controls."""

import copy
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from ulpscope.analysis.runs.bystanders import Survey
from ulpscope.analysis.runs.functions import as_module
from ulpscope.analysis.runs.runner import Runner
from ulpscope.analysis.runs.running import Inputs
from ulpscope.lab import InputError, Progress, Steps, cpu_device
from ulpscope.nested import tensors_in
from ulpscope.scenarios.your_model.catalog import Entry, blamed_on
from ulpscope.scenarios.your_model.passes import Model
from ulpscope.scenarios.your_model.store import bytes_in, kept, store
from ulpscope.text import number
from ulpscope.torch_internals import version_of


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
        _dropping_what_changes(),
        blamed_on(entry.file, "The model could not be built"),
        register_module_parameter_registration_hook(count),
    ):
        returned = entry.function(**settings)
    if not (isinstance(returned, tuple | list) and len(returned) == 2 and callable(returned[0])):
        raise InputError("The function must return two things: a model, and its input.")
    function, input = returned
    # The next setting may change the same objects, as by loading other weights into them.
    with suppress(Exception):  # some can't be copied, and a plain function is its own copy
        function, input = copy.deepcopy(returned)
    given = Inputs(input if type(input) is tuple else (input,), {})
    if isinstance(input, Mapping):
        given = Inputs((), dict(input))
    module = as_module(function, given)
    runner = Runner(module, given, cpu_device(), survey=Survey(module, given))
    model = Model(entry, runner, object())
    _require_room(bytes_in(model))
    return model


@contextmanager
def _dropping_what_changes() -> Iterator[None]:
    """A model that was not copied, and that the block changes, must be built again."""

    def state_of(model: Model) -> object:
        weights = [(id(x), x.dtype, version_of(x)) for x in tensors_in(model.held)]
        return weights, [part.training for part in model.runner.model.modules()]

    before = {key: (x, state_of(x)) for key, x in store().items() if isinstance(x, Model)}
    try:
        yield
    finally:
        for key, (model, state) in before.items():
            if state_of(model) != state:
                model.is_spoiled = True
                del store()[key]


def _require_room(size: int) -> None:
    if size > store().maxsize:
        raise InputError(
            f"This model asks for {number(size / 1e9)} GB or more, past the limit of "
            f"{number(store().maxsize / 1e9)} GB (ULPSCOPE_MODEL_MEMORY)."
        )
