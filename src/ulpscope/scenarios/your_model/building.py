"""Calling a marked function, once for each setting of its controls.

Every setting starts from the file as it was loaded. What the function changes, such as a global
model's dtype, is saved as that setting's state and then undone. It also gets caches of its own.
"""

import copy
from collections.abc import Mapping
from functools import cache, lru_cache
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from ulpscope.analysis.runs.bystanders import Survey
from ulpscope.analysis.runs.functions import as_module
from ulpscope.analysis.runs.isolation import objects_restored
from ulpscope.analysis.runs.runner import Runner
from ulpscope.analysis.runs.running import Inputs
from ulpscope.analysis.runs.snapshots import CACHED_FUNCTION, MOST_ARRAY_BYTES, Snapshot
from ulpscope.analysis.runs.variables import is_users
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
    as_loaded = _as_loaded(entry)
    others = (each.as_built.storages for each in store().values() if isinstance(each, Model))
    shared = as_loaded.storages.union(*others)
    with objects_restored(as_loaded), writes_undone(shared, early=()) as saved:
        caches = as_loaded.all_of(CACHED_FUNCTION)
        as_loaded.replace({id(x): lru_cache(**x.cache_parameters())(x.__wrapped__) for x in caches})
        module, given = _call(entry, settings)
        _copy_what_will_change(Snapshot([module, given, entry.metric]), saved)
        survey = Survey(module, given)
        as_built = survey.snapshot.extended([entry.metric])
        size = _own_bytes(as_built, as_loaded)
    _require_room(size)
    runner = Runner(module, given, cpu_device(), survey=survey)
    return Model(entry, runner, as_loaded, as_built, size)


@cache
def _as_loaded(entry: Entry) -> Snapshot:
    snapshot = Snapshot([entry.function, entry.metric])
    # The function may pick from a neighbour by a computed name, as with getattr.
    files = [x for x in snapshot.all_of(ModuleType) if is_users(vars(x))]
    snapshot.add(x for file in files for name, x in vars(file).items() if name[:2] != "__")
    return snapshot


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


def _copy_what_will_change(snapshot: Snapshot, saved: Saved) -> None:
    """Shared memory is about to get its old values back. So may an array's, under a tensor."""
    copies: dict[int, Any] = {}  # so that tensors which share memory share its copy
    for tensor in filter(has_plain_storage, snapshot.all_of(Tensor)):
        storage = tensor.untyped_storage()
        may_be_an_array = not storage.resizable() and storage.nbytes() <= MOST_ARRAY_BYTES
        if may_be_an_array or saved.get(storage) is not None:
            with torch.inference_mode(tensor.is_inference()):
                tensor.data = copy.deepcopy(tensor.data, copies)


def _own_bytes(as_built: Snapshot, as_loaded: Snapshot) -> int:
    """Those of a setting's own tensors, and of the copies of arrays that its snapshot keeps."""
    tensors = filter(has_plain_storage, as_built.all_of(Tensor))
    own = sum(x.nbytes for x in tensors if x.untyped_storage() not in as_loaded.storages)
    return own + sum(x.nbytes for x in as_built.all_of(np.ndarray) if x.nbytes <= MOST_ARRAY_BYTES)


def _require_room(size: int) -> None:
    if size > store().maxsize:
        raise InputError(
            f"This model asks for {number(size / 1e9)} GB or more, past the limit of "
            f"{number(store().maxsize / 1e9)} GB (ULPSCOPE_MODEL_MEMORY)."
        )
