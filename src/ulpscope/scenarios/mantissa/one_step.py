"""One tensor-core step, term by term, or the same terms as FP32 fused multiply-adds."""

import math
from dataclasses import dataclass
from fractions import Fraction
from typing import cast

import numpy as np
import pandas as pd
import torch
from torch.nn import functional

from ulpscope.arithmetic.architectures import TensorCore, core_of_gpu
from ulpscope.arithmetic.formats import FP32, TF32, Floats, Format, Rounding, round_to, ulp
from ulpscope.arithmetic.reference import fused_multiply_add, trace_step
from ulpscope.lab import (
    Device,
    Flags,
    ParameterError,
    Provenance,
    Result,
    Source,
    standalone_script,
)
from ulpscope.scenarios.mantissa.parameters import ALL_FORMATS, Params
from ulpscope.text import counted, number, right_to

FATES = ("Kept", "Wrong, as the inputs were shortened", "Lost")
# As many products as a TF32 step takes on the H100, so that the two can be compared.
CHAIN_LENGTH = 8


@dataclass(frozen=True)
class _Row:
    """A number to draw in binary. Its bits below `least_kept` are about to be lost."""

    label: str
    value: Fraction
    least_kept: float
    width: int = 0  # significant bits to draw, even if the last of them are zeros
    input_error: float = 0  # how far the shortened inputs have moved it


@dataclass(frozen=True)
class _Working:
    result: float
    rows: list[_Row]
    losses: dict[str, float]
    paragraphs: list[str]


def core_of(params: Params) -> TensorCore | None:
    """The chosen tensor core. FP32 does not use one."""
    format = ALL_FORMATS[params.format]
    core = core_of_gpu(params.gpu, format)
    if core is None and format is not FP32:
        known = [name for name, each in ALL_FORMATS.items() if core_of_gpu(params.gpu, each)]
        raise ParameterError(
            f"{{format}} must be {', '.join(f'{{format:{name}}}' for name in known)} or "
            f"{{format:fp32}} when {{gpu}} is {{gpu:{params.gpu}}}: {format.label} is not among "
            "the formats modelled for its tensor cores"
        )
    return core


def draw_factors(seed: int, spread: int, count: int) -> Floats:
    rng = np.random.default_rng(seed)
    shape = max(16, count), 2  # the same first numbers for every step of up to 16
    sizes = rng.uniform(1, 2, shape) * 2.0 ** -rng.integers(0, spread + 1, shape)
    return np.asarray(rng.choice([-1, 1], shape) * sizes, np.float32)[:count].T


def run(params: Params, device: Device) -> Result:
    core, format = core_of(params), ALL_FORMATS[params.format]
    inputs = draw_factors(params.seed, params.spread, core.block if core else CHAIN_LENGTH)
    factors = round_to(inputs, format, cast(Rounding, params.rounding))
    a, b = factors.tolist()
    moved = np.multiply(a, b) - inputs.astype(np.float64).prod(0)
    total = params.total
    work = _tensor_core(a, b, total, core, moved.tolist()) if core else _chain(a, b, total)
    exact, exact_of_rounded = (
        math.fsum([params.total, *each.astype(np.float64).prod(0)]) for each in (inputs, factors)
    )
    input_error, step_error = exact_of_rounded - exact, work.result - exact_of_rounded
    checked = _check_on_device(device, params, core, factors, work.result)

    # A large total would make the error look small, so it is set against the products alone.
    error, added = abs(work.result - exact), exact - total
    finding = f"These {len(a)} products sum to {number(added)}"
    if total:
        finding += f". Added to a total of {total}, that sum ends up"
    else:
        finding += ", and that sum comes out"
    finding += f" {right_to(error / abs(added))}. "
    if core:
        finding += (
            f"Shortening the inputs to {format.label} moved it by {number(abs(input_error))}, and "
            f"the adding by {number(abs(step_error))}."
        )
        opening = (
            f"**Shorten.** Each input is rounded to {format.label}: the first, {inputs[0, 0]!s}, "
            f"becomes {a[0]:.9g}. So the products' last bits are wrong before anything is added."
        )
    else:
        finding += f"float32 shortens no input, but adding moved it by {number(abs(step_error))}."
        opening = "float32 does not use the tensor core."
    closing = (
        f"The new total is {work.result:.9g}, and the exact one is {exact:.12g}. So the total as a "
        f"whole is {right_to(error / abs(exact))}."
    )
    if checked:
        closing += f" A matmul of the same numbers gave the same bits ({checked.source})."
    losses = {"Rounding the inputs": input_error, **work.losses}
    caveat = (
        "The tensor core follows the models of Microsoft's MMA-Sim and of Khattak and Mikaitis. "
        "No matmul on that GPU has confirmed this particular step."
    )
    if params.gpu == "b200":
        caveat += " The B200 is taken to add as the H100 does."
    return Result(
        finding,
        checked or Provenance(Source.ESTIMATED, f"NVIDIA {params.gpu.upper()}"),
        metrics={
            "result": work.result,
            "input_error": input_error,
            "step_error": step_error,
            "checked": checked is not None,
        },
        tables={
            "bits": _bits(work.rows),
            "terms": pd.DataFrame(
                {
                    "a": inputs[0],
                    "b": inputs[1],
                    "rounded a": a,
                    "rounded b": b,
                    "product": np.multiply(a, b),
                }
            ),
            "losses": pd.DataFrame({"stage": losses.keys(), "change": losses.values()}),
        },
        explanation=(opening, *work.paragraphs, closing),
        notes=(caveat,) if core and not checked else (),
    )


def _tensor_core(
    a: list[float], b: list[float], total: int, core: TensorCore, moved: list[float]
) -> _Working:
    """`moved` is how far shortening the inputs moved each product."""
    step = trace_step(a, b, total, core)
    labels = ["total so far", *map(_signed_product, a, b)]
    rows = [
        _Row(label, Fraction(term.exact), step.quantum, input_error=error)
        for label, term, error in zip(labels, step.terms, [0, *moved], strict=True)
    ]
    label = "new total (negative)" if step.kept_sum < 0 else "new total"
    least_kept = float(ulp(step.kept_sum)) * 2 ** (FP32.fraction_bits - core.result_bits)
    rows.append(_Row(label, Fraction(step.kept_sum), least_kept, 24, math.fsum(moved)))
    cut = sum(term.kept != term.exact for term in step.terms)
    aligning = step.kept_sum - math.fsum(term.exact for term in step.terms)
    last_cut = step.result - step.kept_sum
    effect = (
        f"That shortens {counted(cut, 'term')} here, and changes the sum by {number(aligning)}."
    )
    return _Working(
        step.result,
        rows,
        {"Lining up the terms": aligning, "Cutting the sum": last_cut},
        [
            "**Line up and add.** The terms are lined up as in a written sum, and every bit worth "
            f"less than 2^{step.top_exponent - core.kept_bits} is cut off. "
            + (effect if cut else "Here no term has bits that low.")
            + " The rest is added exactly, so order does not matter within a step.",
            f"**Cut.** The sum is cut to {core.result_bits + 1} bits, a change of "
            f"{number(last_cut)}. Cuts go toward zero, so in a long sum of one sign they build up.",
        ],
    )


def _chain(a: list[float], b: list[float], total: float) -> _Working:
    rows = [_Row("total so far", Fraction(total), 0)]
    lost = Fraction()
    for x, y in zip(a, b, strict=True):
        exact = Fraction(x) * Fraction(y) + Fraction(total)
        sign = " (negative)" if exact < 0 else ""
        rows.append(
            _Row(f"after {_signed_product(x, y)}{sign}", exact, float(ulp(float(exact))), 24)
        )
        total = fused_multiply_add(x, y, total)
        lost += Fraction(total) - exact
    paragraph = (
        "Each exact product is added to the total, which is then rounded to the nearest float32. "
        "A row of the chart is the total just before that. Some round up and some down, so the "
        "losses partly cancel."
    )
    return _Working(total, rows, {"Rounding each total": float(lost)}, [paragraph])


def _signed_product(a: float, b: float) -> str:
    return f"{'−' if a * b < 0 else '+'} {abs(a):.3g} × {abs(b):.3g}"


def _bits(rows: list[_Row]) -> pd.DataFrame:
    """Each row's magnitude in binary, from its leading 1 to its last. A zero is a single 0."""
    cells = []
    for place, row in enumerate(rows):
        size = abs(row.value)
        point = size.denominator.bit_length() - 1
        highest = max(size.numerator.bit_length(), 1) - 1 - point
        lowest = min(-point, highest - row.width + 1) if size else 0
        if row.input_error:  # a product can end in zeros that are wrong
            lowest = min(lowest, math.frexp(row.input_error)[1] - 1)
        for power in range(lowest, highest + 1):
            bit = int(size / Fraction(2) ** power) % 2
            fate = FATES[2 if 2.0**power < row.least_kept else 2.0**power <= abs(row.input_error)]
            cells.append((place, row.label, power, bit, fate))
    return pd.DataFrame(cells, columns=["row", "label", "power", "bit", "fate"])


def _check_on_device(
    device: Device, params: Params, core: TensorCore | None, factors: Floats, result: float
) -> Provenance | None:
    """The label of a matmul on the device that gives the same bits, if there is one.

    A half-precision matmul rounds its output, which hides the step, so those go unchecked.
    """
    if core and (core.format is not TF32 or params.gpu.upper() not in device.name):
        return None
    # The first step only loads the total, the second is ours, and the others add zeros.
    left, right = torch.zeros(2, 64, 32)
    left[0, 0], right[0, 0] = params.total, 1
    ours = slice(factors.shape[1], 2 * factors.shape[1])
    left[0, ours], right[0, ours] = torch.from_numpy(factors)
    output = device.run(functional.linear, left, right, flags=Flags(matmul_tf32=core is not None))
    confirms = output.provenance.source is not Source.ESTIMATED and output.value[0, 0] == result
    return output.provenance if confirms else None


def script(params: Params) -> str:
    core, format = core_of(params), ALL_FORMATS[params.format]
    adding = (
        f"""core = {repr(core).replace(repr(format), "format")}
        result = trace_step(a, b, params.total, core).result"""
        if core
        else """result = params.total
        for x, y in zip(a, b):
            result = fused_multiply_add(x, y, result)"""
    )
    body = f"""
        format = {format!r}
        inputs = draw_factors(params.seed, params.spread, {core.block if core else CHAIN_LENGTH})
        a, b = round_to(inputs, format, params.rounding).tolist()
        {adding}

        products, rounded_products = inputs.astype(float).prod(0), np.multiply(a, b)
        report(
            result=result,
            input_error=(rounded_products - products).sum(),
            step_error=result - params.total - rounded_products.sum(),
        )
    """
    using = globals() | {"Format": Format}  # which the format's repr names
    return standalone_script("One step, term by term.", params, body, using, needs_gpu=False)
