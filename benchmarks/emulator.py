"""The emulator's speed and memory, beside the native matmul and mmasim.

Run `python -m benchmarks.emulator` from the clone's root. It exits 1 if a target is missed.
"""

import sys
from importlib.util import find_spec

import numpy as np
import torch

import ulpscope
from benchmarks.measuring import Table, alternating_medians, extra_bytes, median_seconds
from ulpscope.lab.draws import normal
from ulpscope.recordings.resnet import resnet18
from ulpscope.traces.flags import ALL_TF32, NO_TF32, applied

SIZE = 512
MMASIM_SIZE = 256
LARGE_SIZE = 1104  # ten times the work
LONG_SIZE = 10**7


def operands(size):
    return normal(np.random.default_rng(0), 2, size, size)


def emulated(size, flags):
    a, b = operands(size)

    def multiply():
        with applied(flags), ulpscope.emulate("h100"):
            return a @ b

    return multiply


def warmed_up(size):
    emulated(128, ALL_TF32)()
    return emulated(size, ALL_TF32)


def long_dot_product(terms):
    vector = normal(np.random.default_rng(0), terms)

    def multiply(count=terms):
        with ulpscope.emulate("h100"):
            return vector[:count] @ vector[:count]

    multiply(100_000)
    return multiply


def mmasim_rate():
    """Multiply-adds a second, with Hopper's widest TF32 instruction."""
    from mmasim.nv_ptx import WGMMA

    instruction = WGMMA("Hopper", f"m64n{MMASIM_SIZE}k8.f32.tf32.tf32")
    a, b = operands(MMASIM_SIZE)

    def multiply():
        blocks = []
        for rows in a.split(64):
            total = torch.zeros(64, MMASIM_SIZE)
            for left, right in zip(rows.split(8, 1), b.split(8), strict=True):
                total = instruction(left, right, total)
            blocks.append(total)
        return torch.cat(blocks)

    if not torch.equal(multiply(), ulpscope.mma(a, b, gpu="h100")):
        sys.exit("mmasim and ulpscope.mma disagree")
    return MMASIM_SIZE**3 / median_seconds(multiply, 3)


def resnet_seconds():
    model, image = resnet18(), normal(np.random.default_rng(0), 1, 3, 224, 224)

    def forward():
        with torch.no_grad(), ulpscope.emulate("h100"):
            model(image)

    return median_seconds(forward, 5)


def main():
    table, (a, b) = Table(), operands(SIZE)
    torch.set_num_threads(1)
    ways = [lambda: a @ b, emulated(SIZE, ALL_TF32), emulated(SIZE, NO_TF32)]
    native, tf32, chain = alternating_medians(ways, 31)

    def against_native(seconds):
        return f"{seconds * 1e3:.1f} ms, {seconds / native:.1f}× native"

    table.row(f"Native float32 matmul, {SIZE}³, one thread", f"{native * 1e3:.1f} ms")
    table.row("Emulated TF32", against_native(tf32), "at most 6×", tf32 <= 6 * native)
    table.row("Emulated multiply-add chain", against_native(chain))
    if find_spec("mmasim"):
        ratio = SIZE**3 / tf32 / mmasim_rate()
        name = f"Emulated TF32 against `mmasim` (at {MMASIM_SIZE}³, same bits)"
        table.row(name, f"{ratio:,.0f}× its speed", "at least 150×", ratio >= 150)
    else:
        table.row("Against `mmasim`", "not installed", "at least 150×", False)
    seconds = resnet_seconds()
    table.row("ResNet-18, one 224×224 image", f"{seconds:.2f} s", "under 2 s", seconds < 2)

    torch.set_num_threads(2)
    paired = median_seconds(emulated(SIZE, ALL_TF32), 31)
    table.row("Emulated TF32, two threads", f"{paired * 1e3:.1f} ms, {tf32 / paired:.1f}× as fast")
    paired = median_seconds(lambda: a @ b, 31)
    table.row("Native, two threads", f"{paired * 1e3:.1f} ms, {native / paired:.1f}× as fast")
    share = extra_bytes(warmed_up, LARGE_SIZE) / operands(LARGE_SIZE).nbytes
    name = f"Extra memory at {LARGE_SIZE}³, the output included"
    table.row(name, f"{share:.1f}× the operands", "at most 4×", share <= 4)
    each = extra_bytes(long_dot_product, LONG_SIZE) / LONG_SIZE
    table.row("Extra memory for `v @ v` of 10⁷ values", f"{each:.0f} bytes a value")
    return int(not table.all_met)


if __name__ == "__main__":
    sys.exit(main())
