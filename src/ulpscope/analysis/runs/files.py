"""A model's trace, and its file: safetensors, with a JSON index as one more tensor."""

import json
import os
from dataclasses import dataclass
from pathlib import Path

import msgspec
import safetensors.torch
import torch
from torch import Tensor

from ulpscope.analysis.runs.contents import Contents
from ulpscope.errors import InputError
from ulpscope.storage import StoredFormat, write_whole
from ulpscope.text import counted
from ulpscope.traces.events import ModuleCall

TRACE = StoredFormat("trace", 1, "ulpscope.trace(model, x).save(path)")
DEFAULT_BUDGET = 64_000_000  # bytes of tensors
MOST_BUDGET = 1_000_000_000
MOST_CALLS = 20_000
MAX_BYTES = MOST_BUDGET + 2 * TRACE.max_bytes
_INDEX = "index"


@dataclass(frozen=True, repr=False, eq=False)
class ModelTrace:
    """One run of a model. Give two to `ulpscope.diff`."""

    contents: Contents
    values: dict[str, Tensor]

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one file, whole or not at all. It holds the run's inputs and activations."""
        write_whole(Path(path), trace_bytes(self), "trace")

    def __repr__(self) -> str:
        contents = self.contents
        megabytes = sum(each.nbytes for each in self.values.values()) / 1e6
        facts = [counted(len(contents.crossings) // 2, "module call"), f"{megabytes:.1f} MB"]
        facts += ["with gradients"] * bool(contents.loss)
        facts += ["sampled"] * any(whole.is_sampled for whole in contents.wholes.values())
        return f"{contents.model} on {contents.device} ({contents.source}): {', '.join(facts)}"


def trace_bytes(trace: ModelTrace) -> bytes:
    index = json.dumps(TRACE.header | msgspec.to_builtins(trace.contents)).encode()
    if len(index) > TRACE.max_bytes:
        raise InputError("the run has too many tensors for one file: trace a part of the model")
    as_tensor = torch.frombuffer(bytearray(index), dtype=torch.uint8)
    return safetensors.torch.save(trace.values | {_INDEX: as_tensor})


def load_trace(path: str | os.PathLike[str]) -> ModelTrace:
    try:
        _check_size(os.path.getsize(path))
        with open(path, "rb") as file:
            data = file.read() if os.path.isfile(path) else file.read(MAX_BYTES + 1)
        return parse_trace(data)
    except OSError as error:
        raise InputError(f"can't read the trace {path}: {error.strerror}") from None
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def parse_trace(data: bytes) -> ModelTrace:
    _check_size(len(data))
    not_a_trace = InputError(f"this is not a trace: make one with {TRACE.made_by}")
    if data[4:9] != b"\0\0\0\0{":
        raise not_a_trace
    if int.from_bytes(data[:4], "little") > TRACE.max_bytes:
        raise TRACE.damaged("its list of tensors is too long")
    try:
        values = safetensors.torch.load(data)
    except Exception:  # the parser raises errors of several classes on bad bytes
        raise TRACE.damaged("it is cut short, or its list of tensors is not valid") from None
    index = values.pop(_INDEX, None)
    if index is None or index.dtype != torch.uint8:
        raise not_a_trace
    trace = ModelTrace(TRACE.parse(index.numpy().tobytes(), Contents), values)
    _check_crossings(trace.contents)
    _check_tensors(trace)
    return trace


def _check_size(size: int) -> None:
    if size > MAX_BYTES:
        raise InputError(f"the trace is larger than the limit of {MAX_BYTES // 10**6:,} MB")


def _check_crossings(contents: Contents) -> None:
    """The calls must nest, each once, inside one call of the model itself."""
    if len(contents.crossings) > 2 * MOST_CALLS:
        raise InputError(f"the trace has more than the limit of {MOST_CALLS:,} module calls")
    disordered = TRACE.damaged("its modules are not entered and left in order")
    inside: list[ModuleCall] = []
    entered: set[ModuleCall] = set()
    for crossing in contents.crossings:
        if crossing.module not in contents.modules:
            raise TRACE.damaged("it calls a module that it does not list")
        if crossing.leaving:
            if not inside or inside.pop() != crossing.of:
                raise disordered
        elif crossing.of in entered or (not inside and crossing.of != ModuleCall("")):
            raise disordered
        else:
            inside.append(crossing.of)
            entered.add(crossing.of)
    if inside or not entered:
        raise disordered


def _check_tensors(trace: ModelTrace) -> None:
    contents = trace.contents
    keys = {contents.real_tokens}
    for crossing in contents.crossings:
        keys.update(crossing.tensors.values(), crossing.gradients.values())
    keys.update(x.gradient for facts in contents.modules.values() for x in facts.weights.values())
    for key in filter(lambda key: key is not None, keys):
        if key not in contents.wholes or key not in trace.values:
            raise TRACE.damaged("a tensor that it lists is missing")
        whole, values = contents.wholes[key], trace.values[key]
        fits = len(whole.shape) == len(whole.halvings) == values.ndim and not values.is_complex()
        # The first test keeps a false length from being counted out by the second.
        if not fits or not all(
            whole.shape[axis] >> whole.halvings[axis] <= min(length, MOST_BUDGET)
            and (not values.numel() or len(whole.places(axis)) == length)
            for axis, length in enumerate(values.shape)
        ):
            raise TRACE.damaged("a tensor does not have the shape that it lists")
    if contents.real_tokens is not None and trace.values[contents.real_tokens].ndim != 2:
        raise TRACE.damaged("its padding mask is not a matrix")
