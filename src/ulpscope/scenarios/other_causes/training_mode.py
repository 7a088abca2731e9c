"""Dropout and batch norm, left in training mode."""

import numpy as np
import pandas as pd
import torch

from ulpscope.lab import Device, Result, cpu_device, normal
from ulpscope.scenarios.other_causes.demonstration import Demonstration, Params
from ulpscope.text import percent

CASES = ("Dropout: the same input, twice", "Batch norm: one row, in two batches")


def gaps_between_calls(seed: int, p: float, evaluate: bool, dtype: torch.dtype) -> list[float]:
    """For dropout and then batch norm, the relative gap between two calls that should agree."""
    rng = np.random.default_rng(seed)
    x, others = normal(rng, 2, 8, 256).to(dtype)
    dropout = torch.nn.Dropout(p).train(not evaluate)
    norm = torch.nn.BatchNorm1d(256, dtype=dtype).train(not evaluate)
    with torch.no_grad(), torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        pairs = [(dropout(x), dropout(x)), (norm(x)[0], norm(torch.cat([x[:1], others[1:]]))[0])]
    return [((a - b).norm() / a.norm()).item() for a, b in pairs]


def run(params: Params, device: Device) -> Result:
    single, double = (
        cpu_device().run(gaps_between_calls, params.seed, params.dropout, params.fixed, dtype)
        for dtype in (torch.float32, torch.float64)
    )
    dropout_gap, norm_gap = single.value
    if dropout_gap or norm_gap:
        finding = (
            f"In training mode, dropout's output moves by {percent(dropout_gap)} from one call to "
            f"the next, and batch norm's by {percent(norm_gap)} when the other rows change. No GPU "
            "is involved, and float64's extra digits don't help."
        )
    else:
        finding = (
            "After eval(), both layers repeat in every bit: dropout passes its input through, and "
            "batch norm uses its stored statistics."
        )
    return Result(
        finding,
        single.provenance,
        metrics={"dropout_gap": dropout_gap, "batch_norm_gap": norm_gap},
        tables={
            "gaps": pd.DataFrame({"case": CASES, "float32": single.value, "float64": double.value})
        },
        explanation=(
            "A module starts in training mode, and neither `torch.no_grad()` nor loading weights "
            f"changes that. This dropout then zeroes a fresh {params.dropout:.0%} of its values at "
            "every call, and batch norm scales each row by its current batch.",
            "`eval()` only sets a flag that modules read. `functional.dropout` and the `dropout_p` "
            "of `scaled_dot_product_attention` never see it unless your code passes it on.",
        ),
        notes=("This cause needs no GPU, so it runs on the CPU.",) if device.is_gpu else (),
    )


DEMONSTRATION = Demonstration(
    symptom="My outputs differ in the first digit, and differently each time.",
    tell=(
        "Call the model twice on one device, and once with other rows in the batch. List what is "
        "still training: `[n for n, m in model.named_modules() if m.training]`."
    ),
    fix_code="model.eval()",
    fix_cost="None. Call model.train() before you train again.",
    uses=("dropout", "seed"),
    run=run,
    script_body="""
        gaps = gaps_between_calls(params.seed, params.dropout, params.fixed, torch.float32)
        report(dropout_gap=gaps[0], batch_norm_gap=gaps[1])
    """,
    needs_gpu=False,
)
