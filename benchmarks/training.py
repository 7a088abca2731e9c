"""What an emulated epoch of the Training drift problem costs.

Run `python -m benchmarks.training` from the clone's root. It exits 1 if a target is missed. With
`--replay`, it also trains six runs of 2,000 epochs, and holds their weights against an H100's.
"""

import json
import multiprocessing
import sys
from functools import partial
from itertools import product

import torch

import ulpscope
from benchmarks.measuring import Table, alternating_medians
from tests.ops import digests, trainings

EPOCHS = 12


def emulated(seed, epochs, tf32):
    torch.set_num_threads(1)
    with ulpscope.emulate("h100") as log:
        found = digests.of_drift(seed, epochs, tf32, "cpu")
    return log.exact and found


def main():
    table = Table()
    runs = [partial(emulated, 0, EPOCHS, tf32) for tf32 in (False, True)]
    torch.set_num_threads(1)
    plain, *others = alternating_medians([partial(trainings.drift, 0, EPOCHS), *runs], 7)
    table.row("A plain epoch, one thread", f"{plain / EPOCHS * 1e3:.0f} ms")
    usual, in_tf32 = (f"{each / EPOCHS * 1e3:.0f} ms, {each / plain:.1f}×" for each in others)
    table.row("An emulated epoch", usual, "at most 8×", others[0] <= 8 * plain)
    table.row("The same, with TF32", in_tf32)
    if "--replay" in sys.argv:
        stored = json.loads(digests.PATH.read_text())
        jobs = [(*run, tf32) for run, tf32 in product(trainings.LONG_DRIFTS, (False, True))]
        with multiprocessing.get_context("spawn").Pool() as pool:
            found = pool.starmap(emulated, jobs, 1)
        same = sum(x == stored[digests.drift_key(*job)] for x, job in zip(found, jobs, strict=True))
        table.row(
            "Runs that end with the H100's weights",
            f"{same} of {len(jobs)}",
            "all",
            same == len(jobs),
        )
    return int(not table.all_met)


if __name__ == "__main__":
    sys.exit(main())
