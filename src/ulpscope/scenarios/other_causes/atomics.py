"""Atomic adds arrive in a different order on every run."""

from dataclasses import dataclass
from typing import Annotated

import numpy as np
import pandas as pd
import torch

from ulpscope.arithmetic.formats import ulp
from ulpscope.lab import Device, Flags, Result, Source, normal
from ulpscope.scenarios.other_causes.demonstration import Demonstration, Params, observe_or_estimate
from ulpscope.storage import of_length
from ulpscope.text import counted, duration, number, times

# This many are always run, so that one recording serves every value of `runs`.
MOST_RUNS = 20


@dataclass(frozen=True)
class _Runs:
    first_total: Annotated[list[float], of_length(MOST_RUNS)]
    same_as_run: Annotated[list[int], of_length(MOST_RUNS)]  # the first with the same 16 totals


def scattered_values(seed: int) -> tuple[torch.Tensor, torch.Tensor]:
    rng = np.random.default_rng(seed)
    return torch.from_numpy(rng.integers(0, 16, 32_768)), normal(rng, 32_768).abs()


def add_into_bins(bins: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    return values.new_zeros(16).index_add_(0, bins, values)


def run(params: Params, device: Device) -> Result:
    bins, values = scattered_values(params.seed)

    def measure(deterministic: bool = params.fixed) -> _Runs:
        flags = Flags(deterministic=deterministic)
        runs = [device.run(add_into_bins, bins, values, flags=flags) for _ in range(MOST_RUNS)]
        return _summarise([each.value for each in runs])

    def estimate() -> _Runs:
        rng = np.random.default_rng(params.seed)
        # Threads run in warps of 32, and it is mostly the warps that overtake each other.
        warps = np.arange(len(values)).reshape(-1, 32)
        orders = [warps if params.fixed else rng.permutation(warps) for _ in range(MOST_RUNS)]
        return _summarise([add_into_bins(bins[o.ravel()], values[o.ravel()]) for o in orders])

    seen = observe_or_estimate(
        device, f"atomics/{params.seed}/{params.fixed}", _Runs, measure, estimate
    )
    distinct = len(set(seen.value.same_as_run[: params.runs]))
    totals = np.array(seen.value.first_total[: params.runs])
    exact = float(add_into_bins(bins, values.double())[0])
    spread = float(np.ptp(totals))
    moved = (
        f"took {len(set(totals))} values, spanning {number(spread)}" if spread else "never changed"
    )
    cost, slowdown = _cost(device, bins, values)

    # On Apple's GPUs, deterministic mode accepts this call and changes nothing.
    is_measured = distinct > 1 and not params.fixed and not device.is_emulated
    notes = seen.if_estimated(
        "This GPU was not recorded with this seed, so its real totals would be others."
    )
    if is_measured and len(set(measure(True).same_as_run)) > 1:
        notes += ("The fix does not work on this device: deterministic runs varied too.",)

    finding = f"{params.runs} runs of one index_add_ on the {device.word} gave "
    if seen.provenance.source is Source.ESTIMATED:
        orders = "one fixed order" if params.fixed else "made-up orders"
        finding = f"No GPU ran this. Imitating one, {params.runs} runs on the CPU in {orders} gave "
    if distinct > 1:
        finding += (
            f"{distinct} different answers, as the order of adding keeps changing. Of each "
            f"answer's 16 totals, the one drawn here took {counted(len(set(totals)), 'value')}."
        )
        if params.fixed:
            finding += " Deterministic mode does not cure it on this device."
    elif params.fixed:
        finding += "the same bits, in deterministic mode."
    elif device.is_gpu:
        finding += "the same bits. That is not promised unless deterministic mode is on."
    else:
        finding += "the same bits: it adds in index order. Pick a GPU to see them differ."
    return Result(
        finding,
        seen.provenance,
        metrics={
            "exact_total": exact,
            "distinct_results": distinct,
            "spread": spread,
            "slowdown": slowdown,
        },
        tables={
            "runs": pd.DataFrame(
                {"run": range(1, params.runs + 1), "error": (totals - exact) / ulp(exact)}
            )
        },
        explanation=(
            "On a GPU, thousands of workers add into the same totals at once. An *atomic add* "
            "makes them take turns, but does not say who goes first, and another order rounds "
            "differently.",
            f"The total drawn is {exact:,.5f} when exact, and here it {moved}.",
            cost,
        ),
        notes=notes,
    )


def _summarise(outputs: list[torch.Tensor]) -> _Runs:
    totals = [output.tolist() for output in outputs]
    return _Runs([each[0] for each in totals], [totals.index(each) for each in totals])


def _cost(device: Device, bins: torch.Tensor, values: torch.Tensor) -> tuple[str, float | None]:
    if not device.is_gpu:  # a ratio of its two times would be noise
        return "On the CPU, deterministic mode changes nothing in this call.", None
    free, ordered = (
        device.time(
            f"other-causes/atomics/time/{mode}",
            add_into_bins,
            bins,
            values,
            flags=Flags(deterministic=mode),
        )
        for mode in (False, True)
    )
    if free is None or ordered is None:
        return "The cost of deterministic mode was not recorded on this GPU.", None
    slowdown = ordered.value.seconds / free.value.seconds
    is_busy = free.value.busy or ordered.value.busy
    busy = " The GPU was busy, so these times are rough." if is_busy else ""
    return (
        f"The call takes {duration(free.value.seconds)} by default and "
        f"{duration(ordered.value.seconds)} in deterministic mode, {times(slowdown)} as long "
        f"({free.provenance.source}).{busy}"
    ), slowdown


DEMONSTRATION = Demonstration(
    symptom="The same GPU, the same inputs, and a slightly different answer on every run.",
    tell=("Run it twice on one device. Rounding in a fixed order would repeat."),
    fix_code="torch.use_deterministic_algorithms(True)",
    fix_cost=(
        "Some operations get slower, and those with no deterministic version raise an error. It "
        "makes one set-up repeat; it does not make two devices agree."
    ),
    uses=("runs", "seed"),
    run=run,
    script_body="""
        torch.use_deterministic_algorithms(params.fixed, warn_only=True)
        bins, values = (each.to(device) for each in scattered_values(params.seed))
        # Only a real GPU varies. Under `ulpscope exec`, every run gives the same result.
        results = {tuple(add_into_bins(bins, values).tolist()) for _ in range(params.runs)}
        exact = add_into_bins(bins.cpu(), values.cpu().double())[0]
        report(exact_total=exact, distinct_results_this_time=len(results))
    """,
)
