"""Calling a marked function, once for each setting of its controls.

Every setting starts from the file as it was loaded. What the function changes, such as a global
model's dtype, is saved as that setting's state and then undone.
"""

import copy
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from ulpscope.analysis.runs.bystanders import Survey
from ulpscope.analysis.runs.functions import as_module
from ulpscope.analysis.runs.isolation import objects_restored
from ulpscope.analysis.runs.runner import Runner
from ulpscope.analysis.runs.running import Inputs
from ulpscope.analysis.runs.snapshots import Snapshot
from ulpscope.lab import InputError, Progress, Steps, cpu_device
from ulpscope.scenarios.your_model.catalog import Entry, blamed_on
from ulpscope.scenarios.your_model.passes import Model
from ulpscope.scenarios.your_model.store import kept, store
from ulpscope.text import number
from ulpscope.traces.writes import Saved, WriteWatcher, has_plain_storage, writes_undone


def built(entry: Entry, params: Any) -> Steps[Model]:
    settings = {name: entry.arguments[name][getattr(params, name)] for name in entry.controls}
    key, progress = (entry, repr(settings)), Progress(0, "Building the model")
    # Libraries change PyTorch's settings while they load a model, so this must not pause.
    return kept(key, lambda: _build(entry, settings), progress, cpu_device(), pauses=False)


def _build(entry: Entry, settings: dict[str, Any]) -> Model:
    as_loaded = Snapshot([entry.function, entry.metric])
    for each in as_loaded.unopened:
        if hasattr(type(each), "cache_clear"):  # another setting may have changed what it holds
            each.cache_clear()
    others = (each.as_built.storages for each in store().values() if isinstance(each, Model))
    shared = as_loaded.storages.union(*others)
    with objects_restored(as_loaded), writes_undone(shared, early=()) as saved:
        module, given = _call(entry, settings)
        if any(each is not None for each in saved.values()):
            _copy_what_was_written(Snapshot([module, given, entry.metric]), saved)
        survey = Survey(module, given)
        as_built = survey.snapshot.extended([entry.metric])
    size = sum(each.nbytes() for each in as_built.storages - as_loaded.storages)
    _require_room(size)
    runner = Runner(module, given, cpu_device(), survey=survey)
    return Model(entry, runner, as_loaded, as_built, size)


def _call(entry: Entry, settings: dict[str, Any]) -> tuple[nn.Module, Inputs]:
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
        WriteWatcher(),  # type: ignore[no-untyped-call]
    ):
        returned = entry.function(**settings)
    if not (isinstance(returned, tuple | list) and len(returned) == 2 and callable(returned[0])):
        raise InputError("The function must return two things: a model, and its input.")
    function, input = returned
    given = Inputs(input if type(input) is tuple else (input,), {})
    if isinstance(input, Mapping):
        given = Inputs((), dict(input))
    return as_module(function, given), given


def _copy_what_was_written(snapshot: Snapshot, saved: Saved) -> None:
    """The old memory is about to get its old values back. Tensors that shared it share the copy."""
    tensors = filter(has_plain_storage, snapshot.all_of(Tensor))
    written = [x for x in tensors if saved.get(x.untyped_storage()) is not None]
    for tensor, own in zip(written, copy.deepcopy([x.data for x in written]), strict=True):
        tensor.data = own


def _require_room(size: int) -> None:
    if size > store().maxsize:
        raise InputError(
            f"This model asks for {number(size / 1e9)} GB or more, past the limit of "
            f"{number(store().maxsize / 1e9)} GB (ULPSCOPE_MODEL_MEMORY)."
        )
