"""Make the page's stored files.

    python -m ulpscope.scenarios.language_model.store runs cpu     # or h100, which is emulated
    python -m ulpscope.scenarios.language_model.store cost cpu     # or cuda

`runs` needs the real model. `cost` times its shapes with seeded weights, and downloads nothing.
"""

import argparse
import json
import platform
import time
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice, pairwise, product
from pathlib import Path
from typing import Any

import msgspec
import torch

from ulpscope.devices.catalog import open_device
from ulpscope.lab import Device, Provenance, Source
from ulpscope.ops.tensors import DTYPES
from ulpscope.recordings.networks import network
from ulpscope.scenarios.language_model import stored
from ulpscope.scenarios.language_model.generation import greedy_logits, running
from ulpscope.scenarios.language_model.live import Written, compare_live
from ulpscope.scenarios.language_model.params import (
    CHANGES,
    DTYPE_LABELS,
    FIXABLE,
    Params,
    Run,
    two_runs,
)
from ulpscope.scenarios.language_model.records import Cost
from ulpscope.steps import finish
from ulpscope.storage import write_whole

_TIMED_TOKENS = 6


def stored_params(machine: str) -> Iterator[Params]:
    """Emulating is slow, so the H100's runs start from BF16 only, as a server's would."""
    dtypes = list(DTYPE_LABELS) if machine == "cpu" else ["bf16"]
    for invariant, dtype, change in product((False, True), dtypes, CHANGES):
        if change in FIXABLE or not invariant:
            yield Params(change, dtype, invariant, stored=machine)


def make_runs(device: Device) -> dict[str, Any]:
    done: dict[Run, Written] = {}
    comparisons = []
    for params in stored_params(device.key):
        found = finish(compare_live(params, device, done=done))
        found = msgspec.structs.replace(found, provenance=_as_stored(found.provenance))
        comparisons.append(stored.StoredRun(two_runs(params), found))
        print(
            params.change, params.dtype, params.invariant, found.first_differing_token, flush=True
        )
    return {**stored.RUNS_FORMAT.header, "comparisons": comparisons}


def make_cost(device: Device) -> dict[str, Any]:
    model = network("smollm2").to(device.torch_device)
    seconds: dict[bool, dict[str, float]] = {False: {}, True: {}}
    for dtype, invariant in product(DTYPE_LABELS, seconds):
        run = two_runs(Params(dtype=dtype, invariant=invariant))[1]
        seconds[invariant][dtype] = _seconds_for_a_token(model.to(DTYPES[dtype]), run, device)
    cost = Cost(_as_stored(Provenance(Source.MEASURED, device.name)), seconds[False], seconds[True])
    print(cost)
    return {**stored.COST_FORMAT.header, **msgspec.structs.asdict(cost)}


def _seconds_for_a_token(model: Any, run: Run, device: Device) -> float:
    """The quickest of several. The CPU's time is the process's own, so run it on one thread."""
    clock = time.perf_counter if device.is_gpu else time.process_time
    with running(run, device):
        # Each token has a new shape, for which cuDNN first spends time on choosing a kernel.
        for _warm_up_then_timed in range(2):
            ends = [clock() for _ in islice(greedy_logits(model, [1] * 7, run), 1 + _TIMED_TOKENS)]
    return min(end - start for start, end in pairwise(ends))


def _as_stored(provenance: Provenance) -> Provenance:
    """What was measured is a recording by the time that anyone sees it, and of another machine."""
    if provenance.source is not Source.MEASURED:
        return provenance
    name = provenance.device_name
    if name == "CPU":
        name = f"CPU ({platform.machine()}, {torch.backends.cpu.get_cpu_capability()})"
    return replace(provenance, source=Source.RECORDED, device_name=name)


def main() -> None:
    parser = argparse.ArgumentParser(stored.COMMAND)
    parser.add_argument("what", choices=("runs", "cost"))
    parser.add_argument("device", choices=("cpu", "h100", "cuda"))
    parser.add_argument("--folder", type=Path, default=stored.FOLDER)
    given = parser.parse_args()
    device = open_device(given.device)
    if given.what == "cost" and device.is_emulated:
        parser.error("an emulated GPU can't be timed")
    if given.what == "runs" and given.device == "cuda":
        parser.error("the page shows stored runs of cpu and h100")
    torch.set_num_threads(1)
    document = (make_runs if given.what == "runs" else make_cost)(device)
    import transformers

    document["environment"] = device.environment() | {"transformers": transformers.__version__}
    path = given.folder / f"{given.what}-{given.device}.json"
    write_whole(path, json.dumps(msgspec.to_builtins(document)) + "\n", "stored file")


if __name__ == "__main__":
    main()
