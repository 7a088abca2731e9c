"""Which shapes give the layer's first call a TF32 kernel."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import pandas as pd

from ulpscope.lab import Device, Flags, InputError, Labelled, Progress, Result, Steps, weakest
from ulpscope.lab.guesses import Tf32Use, guess_notes, probably_if, tf32_use
from ulpscope.lab.phrases import TF32_IN_BRIEF
from ulpscope.scenarios.batch_size import block
from ulpscope.scenarios.batch_size.block import BATCHES, STAGES, Params
from ulpscope.text import counted

EXTENTS = {"size": (4, 8, 16, 32), "rows": (1, 4, 16, 64)}
_MOST_UNFILLED = 2**28  # values in a tensor
_EXTENT_WORDS = {"size": "input size {}", "rows": "{} rows per sample"}


def map_kernels(params: Params, device: Device) -> Steps[Result]:
    """In the table, "size" is a Linear's rows per sample."""
    extents = sorted({*EXTENTS[params.extent], getattr(params, params.extent)})
    batches = sorted({*BATCHES, params.batch})
    cells = [cell for extent in extents for cell in _cells(params, device, extent, batches)]
    rows, answers = [], []
    for cell in cells:
        answers.append(answer := _first_call_uses_tf32(cell, device))
        use, source = answer.value, answer.provenance.source.value
        rows.append((getattr(cell, cell.extent), cell.batch, use.used, source, use.guessed))
        yield Progress(len(answers) / len(cells), f"Batch {cell.batch}")
    table = pd.DataFrame(rows, columns=["size", "batch", "tf32", "source", "guessed"])
    found = int(table["tf32"].sum())
    monotonic = all(row.is_monotonic_increasing for _, row in table.groupby("size")["tf32"])
    finding = (
        f"The {STAGES[params.layer][0]} {probably_if(table['guessed'])}gets TF32 "
        f"in {found} of {counted(len(cells), 'shape')}"
    )
    if not monotonic:
        finding += ", with no threshold: a larger batch can switch back"
    if reason := _why_never(params, device):
        finding += f": {reason}"
    return Result(
        finding=finding + ".",
        provenance=weakest(*(answer.provenance for answer in answers)),
        metrics={"tf32_shapes": found, "shapes": len(cells), "monotonic": monotonic},
        tables={"map": table},
        notes=guess_notes(*(answer.value for answer in answers)),
    )


def tf32_without_running(params: Params, device: Device) -> Result | None:
    """Whether a layer that is too large to run gets TF32. None if that can't be told either."""
    if not _can_ask(params, device):
        return None
    alone, chosen = (
        _first_call_uses_tf32(each, device) for each in (replace(params, batch=1), params)
    )

    def gets(use: Tf32Use) -> str:
        return use.probably + ("gets" if use.used else "does not get")

    finding = (
        f"Its shape still tells us this: at batch {params.batch}, the {STAGES[params.layer][0]} "
        f"{gets(chosen.value)} {TF32_IN_BRIEF}."
    )
    if params.batch > 1:
        finding += f" A lone sample {gets(alone.value)} it."
    source = weakest(alone.provenance, chosen.provenance)
    return Result(finding, source, notes=guess_notes(alone.value, chosen.value))


def find_batch(
    params: Params, device: Device, can_run: Callable[[Params], bool] = lambda _: True
) -> Steps[Result]:
    """Search for a batch whose kernel differs in TF32 from a single sample's.

    The chosen input size comes first, then the map's. A real GPU is asked about every batch size.
    An emulated one is asked about the map's only, since the rest would be guesses.
    """
    others = () if device.is_emulated else range(1, BATCHES[-1])
    batches = list(dict.fromkeys((*BATCHES, *others)))
    chosen, first = getattr(params, params.extent), STAGES[params.layer][0]
    extents = list(dict.fromkeys((chosen, *EXTENTS[params.extent])))
    provenances = [_first_call_uses_tf32(params, device).provenance]
    if reason := _why_never(params, device):
        return Result(f"No batch size can switch to TF32: {reason}.", provenances[0])
    for done, extent in enumerate(extents):
        answers = []
        for cell in filter(can_run, _cells(params, device, extent, batches)):
            yield Progress(done / len(extents), f"Batch {cell.batch}")
            answers.append(_first_call_uses_tf32(cell, device))
            alone, latest = answers[0], answers[-1]
            provenances.append(latest.provenance)
            if latest.value.used != alone.value.used:
                words = _EXTENT_WORDS[params.extent]
                moved = f"None at {words.format(chosen)}. " if extent != chosen else ""
                return Result(
                    f"{moved}At {words.format(extent)}, batch {cell.batch} "
                    f"{alone.value.probably or latest.value.probably}switches the {first} to "
                    f"{latest.value.format}.",
                    weakest(alone.provenance, latest.provenance),
                    metrics={"batch": cell.batch, params.extent: extent},
                )
    return Result(
        f"No batch size tried changes the {first}'s precision with these channels.",
        weakest(*provenances),
    )


def _why_never(params: Params, device: Device) -> str:
    if not device.has_tf32:
        return f"this {device.word} has no TF32"
    return "" if params.allows_tf32 else "TF32 is off"


def _first_call_uses_tf32(params: Params, device: Device) -> Labelled[Tf32Use]:
    shapes = block.input_shapes(params, params.batch)
    flags = Flags(params.conv_tf32, params.matmul_tf32)
    trace = device.first_call(partial(block.run_block, params), *shapes, flags=flags)
    return Labelled(tf32_use(trace, device), trace.used_tf32.provenance)


def _cells(params: Params, device: Device, extent: int, batches: list[int]) -> list[Params]:
    """Those that have an answer."""
    changed: dict[str, Any] = {params.extent: extent}
    cells = [replace(params, batch=batch, **changed) for batch in batches]
    return [cell for cell in cells if _can_ask(cell, device)]


def _can_ask(params: Params, device: Device) -> bool:
    """A real GPU has to make the call. An emulated one needs only tensors that are never filled."""
    try:
        (block.check_geometry if device.is_emulated else block.check)(params)
    except InputError:
        return False
    return max(map(math.prod, block.input_shapes(params, params.batch))) <= _MOST_UNFILLED
