"""Find the kernels and the plan of each call that a trace holds, on a real GPU."""

from collections.abc import Iterable
from functools import partial

import numpy as np
import torch

from ulpscope.steps import Progress, Steps
from ulpscope.traces.calls import Call, Clues, Entry, RecordedCall
from ulpscope.traces.kernels import kernel_names_of_each

_CALLS_PER_PROFILE = 100


def record_calls(
    calls: Iterable[Call], device: torch.device, architecture: str | None
) -> Steps[dict[Call, Entry]]:
    """Calls that no recording can hold are left out."""
    wanted = [c for c in dict.fromkeys(calls) if isinstance(c, RecordedCall) and c.is_recordable]
    entries: dict[Call, Entry] = {}
    plans: dict[object, dict[object, None]] = {}  # that each kernel has had, the latest last
    generator = np.random.default_rng(0)
    for first in range(0, len(wanted), _CALLS_PER_PROFILE):
        batch = wanted[first : first + _CALLS_PER_PROFILE]
        names = kernel_names_of_each(
            device, [partial(c.run, c.revealing_operands(generator, device)) for c in batch]
        )
        for call, kernels in zip(batch, names, strict=True):
            done = len(entries)
            yield Progress(done / len(wanted), f"call {done + 1:,} of {len(wanted):,}")
            earlier = plans.setdefault((type(call), kernels), {})
            entry = entries[call] = call.record(
                device, Clues(architecture, kernels, [*earlier][::-1])
            )
            if entry.exact:
                earlier.pop(entry.plan, None)
                earlier[entry.plan] = None
    return entries
