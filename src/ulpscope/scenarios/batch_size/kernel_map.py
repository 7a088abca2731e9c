"""Which shapes give the 1×1 conv a TF32 kernel."""

from dataclasses import replace
from functools import partial

import pandas as pd

from ulpscope.lab import Device, InputError, Labelled, Progress, Provenance, Result, Steps, weakest
from ulpscope.scenarios.batch_size.block import BATCHES, Params, check, input_shapes, run_block
from ulpscope.text import counted

SIZES = (4, 8, 16, 32)


def map_kernels(params: Params, device: Device) -> Steps[Result]:
    cells = [
        replace(params, size=size, batch=batch)
        for size in sorted({*SIZES, params.size})
        for batch in sorted({*BATCHES, params.batch})
    ]
    cells = list(filter(_is_possible, cells))
    answers = []
    for cell in cells:
        answers.append(_first_conv_uses_tf32(cell, device))
        yield Progress(len(answers) / len(cells), f"Size {cell.size}, batch {cell.batch}")
    table = pd.DataFrame(
        [
            (cell.size, cell.batch, answer.value, answer.provenance.source.value)
            for cell, answer in zip(cells, answers, strict=True)
        ],
        columns=["size", "batch", "tf32", "source"],
    )
    found = int(table["tf32"].sum())
    monotonic = all(row.is_monotonic_increasing for _, row in table.groupby("size")["tf32"])
    finding = f"The 1×1 conv gets a TF32 kernel in {found} of {counted(len(cells), 'shape')}"
    if not monotonic:
        finding += ", and no threshold describes them: a larger batch can switch back to float32"
    return Result(
        finding=finding + ".",
        provenance=weakest(*(answer.provenance for answer in answers)),
        metrics={"tf32_shapes": found, "shapes": len(cells), "monotonic": monotonic},
        tables={"map": table},
    )


def find_batch(params: Params, device: Device) -> Steps[Result]:
    """Search for a batch whose kernel differs in TF32 from a single sample's.

    The chosen input size comes first, then the map's. A real GPU is asked about every batch size.
    An emulated one is asked about the map's only, since the rest would be guesses.
    """
    others = () if device.is_emulated else range(1, BATCHES[-1])
    batches = list(dict.fromkeys((*BATCHES[1:], *others)))
    sizes = list(dict.fromkeys((params.size, *SIZES)))
    provenances: list[Provenance] = []

    def uses_tf32(cell: Params) -> bool:
        answer = _first_conv_uses_tf32(cell, device)
        provenances.append(answer.provenance)
        return answer.value

    alone = uses_tf32(replace(params, batch=1))
    if not (device.has_tf32 and params.conv_tf32):
        reason = "TF32 is off" if device.has_tf32 else f"this {device.word} has no TF32"
        return Result(f"No batch size can switch to TF32: {reason}.", provenances[0])
    for done, size in enumerate(sizes):
        cells = [replace(params, size=size, batch=batch) for batch in batches]
        cells = list(filter(_is_possible, cells))
        if cells:
            provenances.clear()
            alone = uses_tf32(replace(params, size=size, batch=1))
        for cell in cells:
            yield Progress(done / len(sizes), f"Size {size}, batch {cell.batch}")
            if uses_tf32(cell) != alone:
                moved = "" if size == params.size else f"None at input size {params.size}. "
                return Result(
                    f"{moved}At size {size}, batch {cell.batch} switches the 1×1 conv to "
                    f"{'float32' if alone else 'TF32'}.",
                    weakest(provenances[0], provenances[-1]),
                    metrics={"batch": cell.batch, "size": size},
                )
    return Result(
        "No batch size tried changes the 1×1 conv's precision with these channels.",
        weakest(*provenances),
    )


def _first_conv_uses_tf32(params: Params, device: Device) -> Labelled[bool]:
    block = partial(run_block, params)
    return device.first_call(block, *input_shapes(params), flags=params.flags).used_tf32


def _is_possible(params: Params) -> bool:
    try:
        check(params)
    except InputError:
        return False
    return True
