"""One seed gives different random numbers on CPU and GPU."""

from typing import Annotated

import numpy as np
import pandas as pd
import torch

from ulpscope.analysis.measures import measure_gap
from ulpscope.lab import Device, Result
from ulpscope.scenarios.other_causes.demonstration import (
    Demonstration,
    Params,
    observe_or_estimate,
    who_ran,
)
from ulpscope.storage import of_length
from ulpscope.text import number

DRAWS = 16


def draw(seed: int, device: torch.device, on_cpu_first: bool) -> torch.Tensor:
    where = torch.device("cpu") if on_cpu_first else device
    generator = torch.Generator(where).manual_seed(seed)
    return torch.rand(16, generator=generator, device=where).to(device).cpu()


def cuda_uniform(seed: int, thread: int) -> float:
    """A CUDA thread's first `torch.rand` number. In a short draw, thread i gives element i.

    The generator is Philox 4×32 with ten rounds, from Salmon et al., "Parallel Random Numbers:
    As Easy as 1, 2, 3".
    """
    word = 2**32
    a, b, c, d = 0, 0, thread, 0
    key_high, key_low = divmod(seed, word)
    for _ in range(10):
        high_a, low_a = divmod(0xD2511F53 * a, word)
        high_c, low_c = divmod(0xCD9E8D57 * c, word)
        a, b, c, d = high_c ^ b ^ key_low, low_c, high_a ^ d ^ key_high, low_a
        key_low, key_high = (key_low + 0x9E3779B9) % word, (key_high + 0xBB67AE85) % word
    return float(np.float32((float(np.float32(a)) + 0.5) / word)) % 1.0


def run(params: Params, device: Device) -> Result:
    cpu = draw(params.seed, torch.device("cpu"), True).tolist()
    seen = observe_or_estimate(
        device,
        f"seeds/{params.seed}/{params.fixed}",
        Annotated[list[float], of_length(DRAWS)],
        lambda: draw(params.seed, device.torch_device, params.fixed).tolist(),
        lambda: cpu if params.fixed else [cuda_uniform(params.seed, i) for i in range(DRAWS)],
    )
    gap = measure_gap(seen.value, cpu)
    if gap.differing:
        finding = (
            f"With one seed, {gap.differing} of {DRAWS} random numbers differ between the CPU and "
            f"the {who_ran(seen, device)}, by up to {number(gap.max_abs)}. That is not rounding: "
            "each has its own generator."
        )
    elif params.fixed:
        finding = f"Drawn on the CPU and then moved, all {DRAWS} random numbers are the same."
    else:
        finding = (
            f"All {DRAWS} random numbers are the same, because both sides use the CPU's "
            "generator. Pick a GPU to see them differ."
        )
    table = pd.DataFrame({"draw": range(1, DRAWS + 1), "CPU": cpu, device.series_name: seen.value})
    return Result(
        finding,
        seen.provenance,
        metrics={"differing": gap.differing, "max_abs": gap.max_abs},
        tables={"draws": table.melt("draw", var_name="side")},
        explanation=(
            "A seed picks a starting point for a generator; it does not pick the generator. "
            "A GPU has its own, so that thousands of workers can draw at once.",
            f"With seed {params.seed}, `torch.rand` starts at {cpu[0]:.4f} on the CPU"
            + f", and at {seen.value[0]:.4f} on the {who_ran(seen, device)}" * bool(gap.differing)
            + ".",
        ),
        notes=seen.if_estimated(
            "This draw was not recorded. It is worked out by the GPU's algorithm, Philox."
        ),
    )


DEMONSTRATION = Demonstration(
    symptom="I set every seed, yet CPU and GPU runs differ from the very first step.",
    tell=("Compare before any arithmetic. Rounding changes the last digits, not the first."),
    fix_code="x = torch.rand(16).to(device)  # not torch.rand(16, device=device)",
    fix_cost="One copy to the GPU. Dropout masks are still drawn on the device, and still differ.",
    uses=("seed",),
    run=run,
    script_body="""
        cpu = draw(params.seed, torch.device("cpu"), True).double()
        if emulated and not params.fixed:
            drawn = torch.tensor([cuda_uniform(params.seed, thread) for thread in range(16)])
        else:
            drawn = draw(params.seed, device, params.fixed)
        gaps = (drawn.double() - cpu).abs()
        report(differing=gaps.count_nonzero(), max_abs=gaps.max())
    """,
)
