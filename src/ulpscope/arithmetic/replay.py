"""Compute many dot products by a plan, on several threads."""

import itertools
import os
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import numpy as np

from ulpscope.arithmetic.formats import Floats, Format
from ulpscope.arithmetic.joining import ending_of
from ulpscope.arithmetic.plans import Plan
from ulpscope.arithmetic.scalar import unit_of
from ulpscope.arithmetic.schedule import schedule_of
from ulpscope.arithmetic.tiles import CHAIN_BLOCK, WIDTH, Operand, count_tiles, tile_kernel

_WORK_PER_THREAD = 4_000_000  # multiply-adds; less is not worth waking a thread for


def multiply(
    plan: Plan, left: Operand, right: Operand, bias: Floats | None, dtype: Format, threads: int
) -> Floats:
    """Every line of `left` against every line of `right`, as (group, left line, right line)."""
    shape = len(left.groups), len(left.lines), len(right.lines)
    # Vector lanes run along the right operand's lines, so put the better fit there.
    swap = -shape[1] % WIDTH * shape[2] < -shape[2] % WIDTH * shape[1]
    if swap:
        left, right = right, left
    output = np.zeros((shape[0], len(left.lines), len(right.lines)), np.float32)
    result = output.transpose(0, 2, 1) if swap else output
    if bias is not None:
        result[...] = bias

    unit = unit_of(plan.core, plan.rounding, CHAIN_BLOCK)
    kernel, schedule = tile_kernel(unit.block, plan.core is not None), schedule_of(plan, unit.block)
    ending = ending_of(plan.stored, None if bias is None else plan.bias or "last", dtype)
    tiles = count_tiles(output)
    threads = min(threads, tiles, output.size * plan.terms // _WORK_PER_THREAD)
    edges = [tiles * i // threads for i in range(threads)] if threads > 1 else [0]
    own, *others = itertools.pairwise([*edges, tiles])
    pool = _pool(os.getpid())
    jobs = [
        pool.submit(kernel, left, right, output, unit, schedule, ending, *span) for span in others
    ]
    kernel(left, right, output, unit, schedule, ending, *own)
    for job in jobs:
        job.result()
    return result


@cache
def _pool(process: int) -> ThreadPoolExecutor:
    """One pool for each process, since threads don't survive a fork."""
    return ThreadPoolExecutor(os.cpu_count(), f"ulpscope-{process}")
