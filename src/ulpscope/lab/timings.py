"""What TF32 buys: the same code timed with it allowed and forbidden."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import pandas as pd
import torch

from ulpscope.devices.base import Device
from ulpscope.lab.scenario import Result
from ulpscope.steps import Progress, Steps
from ulpscope.text import counted, listed, times
from ulpscope.traces.flags import ALL_TF32, NO_TF32
from ulpscope.traces.provenance import Provenance, Source

BUSY_NOTE = "Something else was using the GPU, so these timings may be too slow."
CLEARLY_FASTER = 1.1  # timings closer than this factor are called the same
_COLUMNS = ["label", "without_tf32", "with_tf32", "speed_up"]


@dataclass(frozen=True)
class Contest:
    label: str
    key: str  # names its timings in a recording
    function: Callable[..., torch.Tensor]
    make_inputs: Callable[[], tuple[torch.Tensor, ...]]


def time_with_and_without_tf32(device: Device, contests: Sequence[Contest]) -> Steps[Result]:
    """A table, "timings", of median seconds. It leaves out what a recording lacks."""
    rows, notes = [], set()
    provenance = Provenance(Source.ESTIMATED, device.name)
    for done, contest in enumerate(contests):
        yield Progress(done / len(contests), f"Timing {contest.label}")
        # An emulated device only looks the key up.
        inputs = () if device.is_emulated else device.put(contest.make_inputs())
        without, allowed = (
            device.time(f"{contest.key}/{name}", contest.function, *inputs, flags=flags)
            for name, flags in (("fp32", NO_TF32), ("tf32", ALL_TF32))
        )
        del inputs  # a run that is dropped at the next step must not hold GPU memory
        if without and allowed:
            slow, fast = without.value.seconds, allowed.value.seconds
            rows.append((contest.label, slow, fast, slow / fast))
            provenance = allowed.provenance
            if without.value.busy or allowed.value.busy:
                notes.add(BUSY_NOTE)
    if not rows:
        finding = (
            f"Speed can't be emulated, and these timings were not recorded on the {device.name}."
        )
    elif not device.has_tf32:
        finding = "This device has no TF32, so both settings run the same kernels."
    else:
        speeds = listed([f"{times(speed_up)} for {label}" for label, _, _, speed_up in rows])
        finding = f"With TF32 allowed, the speed-up is {speeds}."
    if 0 < len(rows) < len(contests):
        notes.add(f"Left out: {counted(len(contests) - len(rows), 'size')} with no recorded time.")
    return Result(
        finding,
        provenance,
        tables={"timings": pd.DataFrame(rows, columns=_COLUMNS)},
        notes=tuple(sorted(notes)),
    )
