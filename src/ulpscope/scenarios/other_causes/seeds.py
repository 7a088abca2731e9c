"""One seed gives different random numbers on CPU and GPU."""

from typing import Annotated, Any

import pandas as pd
import torch

from ulpscope.analysis.measures import measure_gap
from ulpscope.devices.catalog import emulated_gpu
from ulpscope.lab import Device, Labelled, Result, cpu_device
from ulpscope.scenarios.other_causes.demonstration import Demonstration, Params, who_ran
from ulpscope.storage import of_length
from ulpscope.text import number
from ulpscope.traces import randomness

DRAWS, _LARGE = 16, 300_000


def draw(seed: int, device: torch.device, count: int = 16) -> torch.Tensor:
    torch.manual_seed(seed)
    return torch.rand(count, device=device)


def _drawn_on(device: Device, seed: int, count: int = DRAWS) -> Labelled[torch.Tensor]:
    with randomness.preserved(device.torch_device):
        ran = device.run(lambda: draw(seed, device.torch_device, count))
    return Labelled(ran.value, ran.provenance)


def _two_cards(seed: int) -> str:
    first, second = (
        _drawn_on(emulated_gpu(x), seed, _LARGE).value.numpy() for x in ("a100", "h100")
    )
    return (
        "**Two GPUs can differ too, but only in large tensors.** Each value gets a worker of its "
        f"own, until the card has no more, and from there on workers take turns. Of {_LARGE:,} "
        f"numbers, an A100 and an H100 share the first {(first != second).argmax():,}, which is "
        "how many workers the A100 has. That is an estimate: no real A100 was tried."
    )


def run(params: Params, device: Device) -> Result:
    cpu = _drawn_on(cpu_device(), params.seed).value.tolist()

    def on_device() -> Labelled[list[float]]:
        if params.fixed:
            moved = device.run(torch.clone, torch.tensor(cpu))
            return Labelled(moved.value.tolist(), moved.provenance)
        drawn = _drawn_on(device, params.seed)
        return Labelled(drawn.value.tolist(), drawn.provenance)

    # A recording comes first, since it may be of a GPU that has another kind of generator.
    key = f"other-causes/seeds/{params.seed}/{params.fixed}"
    kind: Any = Annotated[list[float], of_length(DRAWS)]
    seen = device.observe(key, kind, lambda: on_device().value) or on_device()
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
    other = f", and at {seen.value[0]:.4f} on the {who_ran(seen, device)}" if gap.differing else ""
    table = pd.DataFrame({"draw": range(1, DRAWS + 1), "CPU": cpu, device.series_name: seen.value})
    return Result(
        finding,
        seen.provenance,
        metrics={"differing": gap.differing, "max_abs": gap.max_abs},
        tables={"draws": table.melt("draw", var_name="side")},
        explanation=(
            "A seed picks a starting point for a generator; it does not pick the generator. "
            "A GPU has its own, so that thousands of workers can draw at once.",
            f"With seed {params.seed}, `torch.rand` starts at {cpu[0]:.4f} on the CPU{other}.",
            _two_cards(params.seed),
        ),
        notes=seen.if_estimated(
            "This draw was not recorded. It follows NVIDIA's generator, "
            "as checked on an H100 and an H200."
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
        drawn = cpu = draw(params.seed, torch.device("cpu"))
        if not params.fixed:
            drawn = draw(params.seed, device).cpu()
        gaps = (drawn.double() - cpu).abs()
        report(differing=gaps.count_nonzero(), max_abs=gaps.max())
    """,
)
