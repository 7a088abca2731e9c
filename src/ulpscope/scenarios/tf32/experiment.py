"""The operation in four formats, each against float64."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pandas as pd
import torch

from ulpscope.analysis.measures import Gap, doubles, gap_row, in_float64, log_histogram, measure_gap
from ulpscope.lab import Device, Progress, Provenance, Result, Steps, normal, weakest
from ulpscope.lab.guesses import Tf32Use, guess_notes, tf32_use
from ulpscope.lab.timings import Contest, time_with_and_without_tf32
from ulpscope.scenarios.tf32 import operation
from ulpscope.scenarios.tf32.operation import FORMATS, Params
from ulpscope.text import counted, listed, number, percent, times

_SWEPT_K = (8, 32, 128, 512, 2048, 8192)
_SWEPT_CHANNELS = (1, 4, 16, 64, 256)
_TIMED_SIZES = (512, 2048, 8192)


@dataclass(frozen=True)
class _Comparison:
    gaps: dict[str, Gap]
    errors: pd.DataFrame
    tf32: Tf32Use
    flag_changed_bits: bool
    provenance: Provenance

    def rel_l2(self, format: str) -> float | None:
        """None if any output overflowed: the error of the rest would flatter the format."""
        return None if self.gaps[format].non_finite else self.gaps[format].rel_l2


def _compare(params: Params, device: Device) -> Steps[_Comparison]:
    inputs = operation.make_inputs(params)
    yield Progress(0, "In float64")
    exact = doubles(in_float64(partial(operation.operate, params), *inputs))
    typical = float(np.sqrt(np.square(exact).mean())) or 1.0
    gaps: dict[str, Gap] = {}
    histograms, runs = [], {}
    for format in FORMATS:
        progress = Progress(len(gaps) / len(FORMATS), f"{format}, K = {params.terms:,}")
        yield progress
        job = operation.workload(params, format, inputs)
        runs[format] = ran = device.run(job.function, *job.inputs, flags=job.flags)
        yield progress
        gaps[format] = measure_gap(ran.value, exact)
        # In this unit, the errors' root mean square is the relative error that the finding quotes.
        histograms.append(log_histogram({format: (doubles(ran.value) - exact) / typical}))
    return _Comparison(
        gaps,
        pd.concat(histograms, ignore_index=True),
        tf32_use(runs["TF32"].trace, device),
        not torch.equal(runs["TF32"].value, runs["FP32"].value),
        weakest(*(ran.provenance for ran in runs.values())),
    )


def _format_table(found: _Comparison) -> pd.DataFrame:
    """A format that overflowed has no error figures: its other outputs would flatter it."""
    table = pd.DataFrame(gap_row(gap, format=name) for name, gap in found.gaps.items())
    table.loc[table["non_finite"] > 0, ["max_abs", "mean_abs", "sum_abs", "rel_l2"]] = np.inf
    return table


def experiment(params: Params, device: Device) -> Steps[Result]:
    found = yield from _compare(params, device)
    overlaid = ", so the TF32 curve lies on float32's" * bool(found.gaps["FP32"].differing)
    unused = f"Allowing TF32 {found.tf32.probably}did not lead to a TF32 kernel here" + (
        f". But the flag {found.tf32.probably}changed the kernel to another float32 one, which "
        "adds in another order, so the two curves differ."
        if found.flag_changed_bits
        else f", and changed no bit{overlaid}."
    )
    return Result(
        finding=_finding(params, device, found),
        provenance=found.provenance,
        metrics={
            **{f"rel_l2_{format.lower()}": found.rel_l2(format) for format in FORMATS},
            "non_finite_fp16": found.gaps["FP16"].non_finite,
            "used_tf32": found.tf32.used,
            "flag_changed_bits": found.flag_changed_bits,
        },
        tables={
            "errors": found.errors,
            "formats": _format_table(found),
        },
        explanation=_explanation(params, device, found),
        notes=(*[unused] * (not found.tf32.used), *guess_notes(found.tf32)),
    )


def _finding(params: Params, device: Device, found: _Comparison) -> str:
    fp32, tf32, fp16 = (found.gaps[format] for format in ("FP32", "TF32", "FP16"))
    plain, rounded = number(fp32.rel_l2), number(tf32.rel_l2)
    probably = found.tf32.probably
    if not found.tf32.used:
        if device.has_tf32:
            reason = f"The GPU {probably}picks a float32 kernel here, even with TF32 on"
        else:
            reason = f"This {device.word} has no TF32"
        return (
            f"{reason}: the relative error is {rounded} with the flag on and {plain} with it off."
        )
    if not params.allow_tf32:
        return f"With TF32 off the relative error is {plain}; with it on, {probably}{rounded}."
    if not tf32.differing:
        return f"TF32 {probably}ran and lost nothing: its 11 bits hold these inputs exactly."
    if fp16.non_finite:
        return (
            f"TF32's relative error is {probably}{rounded}, against {plain} in float32; FP16 has "
            "TF32's precision but less range, and "
            f"{percent(fp16.non_finite / fp16.total)} of its outputs overflow."
        )
    factor = f", {times(tf32.rel_l2 / fp32.rel_l2)} as much" if fp32.differing else ""
    return (
        f"The relative error against float64 is {plain} in float32 and {probably}{rounded} with "
        f"TF32{factor}."
    )


def _explanation(params: Params, device: Device, found: _Comparison) -> tuple[str, ...]:
    def error(format: str) -> str:
        gap = found.gaps[format]
        if gap.non_finite:
            return f"{counted(gap.non_finite, 'output')} that overflowed"
        vanished = ", since every output underflows to 0" * (gap.rel_l2 == 1)
        return f"a relative error of {number(gap.rel_l2)}{vanished}"

    word, probably = device.word, found.tf32.probably
    choice = f"This {word} has none."
    if device.has_tf32:
        choice = (
            f"With the flag on, the GPU {probably}picks a {found.tf32.format} kernel for this "
            f"{params.operation}."
        )
    return (
        "**Relative error** here is the length of the vector of errors over the length of the "
        "exact output (relative L2), with float64 standing in for exact. The chart divides each "
        "output's error by the outputs' typical size, so the overall figure is the root mean "
        "square of its curve. Each output is a sum of "
        f"{counted(params.terms, 'product')}. Float32 (FP32) keeps 24 significant bits, and gives "
        f"{error('FP32')}.",
        "**TF32 is a mode, not a dtype.** Tensors stay float32, but a TF32 routine (a kernel) "
        "rounds each input to 11 significant bits, which moves it by up to 4.9e-4 of itself. "
        "Tensor cores, the GPU's matrix units, then multiply them and keep a float32 total. With "
        f"TF32 allowed{' but unused' * (not found.tf32.used)}, this {word} {probably}gives "
        f"{error('TF32')}.",
        "**The flag allows TF32; it does not force it.** The library picks a kernel by shape, "
        f"and NVIDIA's GPUs have had TF32 kernels since the Ampere generation. {choice} "
        "By default PyTorch allows TF32 in convs, and not in matmuls.",
        "**FP16 and BF16 are dtypes**, so the output is rounded as well as the inputs. FP16 has "
        f"TF32's 11 bits, but loses them below 6.1e-5 and ends at 65,504: it gives "
        f"{error('FP16')}. BF16 has float32's range and only 8 bits: it gives {error('BF16')}.",
    )


def swept(params: Params) -> Params:
    """What `sweep_terms` runs, less the number of terms. Small fixed shapes keep it quick."""
    return Params(
        operation=params.operation,
        m=64,
        n=64,
        size=10,
        distribution=params.distribution,
        seed=params.seed,
    )


def sweep_terms(params: Params, device: Device) -> Steps[Result]:
    base = swept(params)
    if base.operation == "matmul":
        cases = [replace(base, k=k) for k in _SWEPT_K]
    else:
        cases = [replace(base, channels=channels) for channels in _SWEPT_CHANNELS]
    found = []
    for case in cases:
        found.append((yield from _compare(case, device)))
    table = pd.DataFrame(
        {
            "terms": case.terms,
            "format": format,
            "rel_l2": each.rel_l2(format),
            "used_tf32": each.tf32.used,
        }
        for case, each in zip(cases, found, strict=True)
        for format in FORMATS
    )
    return Result(
        _sweep_finding([case.terms for case in cases], found),
        weakest(*(each.provenance for each in found)),
        tables={"by_terms": table},
        notes=guess_notes(*(each.tf32 for each in found)),
    )


def _sweep_finding(terms: list[int], found: list[_Comparison]) -> str:
    def trend(format: str) -> str:
        errors = [number(each.gaps[format].rel_l2) for each in found]
        if len(set(errors)) == 1:
            return f"stays at {errors[0]}"
        if errors[0] == errors[-1]:
            return f"starts and ends at {errors[0]}"
        return f"goes from {errors[0]} to {errors[-1]}"

    finding = (
        f"From {terms[0]:,} terms to {terms[-1]:,}, the relative error {trend('FP32')} in float32, "
        f"and {trend('TF32')} with TF32 allowed."
    )
    unused = [f"{k:,}" for k, each in zip(terms, found, strict=True) if not each.tf32.used]
    probably = "probably " * any(each.tf32.guessed for each in found)
    if len(unused) == len(found):
        return f"{finding} At every length, {probably}a float32 kernel ran."
    if unused:
        return (
            f"{finding} The kernel changes on the way: at K = {listed(unused)}, {probably}a "
            "float32 one ran even with the flag on."
        )
    return finding


def time_squares(_: Params, device: Device) -> Steps[Result]:
    def square(size: int) -> tuple[torch.Tensor, ...]:
        # Repeating a tile is much quicker than drawing every value.
        tile = normal(np.random.default_rng(0), _TIMED_SIZES[0], _TIMED_SIZES[0])
        return (tile.to(device.torch_device).repeat(size // len(tile), size // len(tile)),)

    # Without TF32 there is nothing to gain, and a CPU would take minutes over the largest.
    sizes = _TIMED_SIZES if device.has_tf32 else _TIMED_SIZES[:1]
    contests = [
        Contest(f"n = {size:,}", f"tf32/square/{size}", lambda x: x @ x, partial(square, size))
        for size in sizes
    ]
    return time_with_and_without_tf32(device, contests)
