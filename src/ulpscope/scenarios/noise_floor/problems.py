"""Five small computations, from one that tames rounding to one that rounding takes over."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from ulpscope.lab import Data, Operation, Story, normal
from ulpscope.lab.parameters import choice, integer, random_seed, real, switch

PROBLEMS = {
    "matmul": "A plain matmul",
    "cancellation": "A close subtraction",
    "solve": "Touchy equations",
    "rollout": "A chaotic loop",
    "updates": "Updates lost in bfloat16",
}


@dataclass(frozen=True)
class Params:
    problem: str = choice("matmul", PROBLEMS, "Computation", "What is computed.")
    terms: int = integer(
        1024,
        2,
        16_384,
        "Products in each sum",
        "Longer sums round more often.",
        stops=(16, 128, 1024, 4096, 16_384),
    )
    offset: float = real(
        300,
        0,
        10_000,
        "Average of the data",
        "The data varies by about 1 around it.",
        stops=(0, 3, 30, 300, 3000),
    )
    condition: float = real(
        1000,
        1,
        10_000,
        "Condition number",
        "How many times the answer can magnify a change in the inputs.",
        stops=(1, 10, 100, 1000, 10_000),
    )
    rate: float = real(
        0.97,
        0.4,
        1,
        "Rate",
        "Below about 0.87 the values settle. Above it, most rates are chaotic.",
        stops=(0.6, 0.8, 0.9, 0.97),
    )
    learning_rate: float = real(
        0.001,
        0.0001,
        0.1,
        "Learning rate",
        "The size of each update.",
        stops=(0.0001, 0.001, 0.003, 0.01, 0.1),
    )
    bug: float = real(
        0.1,
        0.0001,
        10,
        "Planted bug, in %",
        "How much too large the bug makes one input.",
        stops=(0.0001, 0.001, 0.01, 0.1, 1, 10),
    )
    stable: bool = switch(False, "Use the stable formula", "The same maths, with less rounding.")
    seed: int = random_seed()


def make_inputs(params: Any) -> tuple[torch.Tensor, torch.Tensor]:
    """The first is the one that the planted bug makes too large."""
    rng = np.random.default_rng(params.seed)
    if params.problem == "matmul":
        return normal(rng, 4, params.terms), normal(rng, params.terms, 12)
    if params.problem == "cancellation":
        return normal(rng, 48, 1024), torch.tensor(params.offset)
    if params.problem == "solve":
        left, right = (np.linalg.qr(rng.standard_normal((rows, 48)))[0] for rows in (96, 48))
        matrix = left * np.geomspace(1, 1 / params.condition, 48) @ right
        target = matrix @ rng.standard_normal((48, 1))
        return torch.from_numpy(target).float(), torch.from_numpy(matrix).float()
    if params.problem == "rollout":
        return torch.tensor(params.rate), torch.tensor(rng.uniform(0.1, 0.9)).float()
    return torch.tensor(params.learning_rate), torch.from_numpy(
        rng.uniform(1, 2, 64)
    ).bfloat16().float()


def compute(params: Any, first: torch.Tensor, second: torch.Tensor) -> torch.Tensor:
    """48 outputs, or 48 steps. Given float64 inputs, it gives the exact answer."""
    if params.problem == "matmul":
        return (first @ second).flatten()
    if params.problem == "cancellation":
        x = first + second
        if params.stable:
            return (x - x.mean(1, keepdim=True)).square().mean(1)
        return (x * x).mean(1) - x.mean(1) ** 2
    if params.problem == "solve":
        target, matrix = first, second
        if params.stable:
            q, r = torch.linalg.qr(matrix)
            return torch.linalg.solve_triangular(r, q.T @ target, upper=True).flatten()  # type: ignore[no-any-return]
        return torch.linalg.solve(matrix.T @ matrix, matrix.T @ target).flatten()  # type: ignore[no-any-return]
    history = []
    if params.problem == "rollout":
        x = second
        for _ in range(48):
            x = first * torch.sin(torch.pi * x)
            history.append(x)
        return torch.stack(history)
    is_wide = params.stable or second.dtype == torch.float64
    weights = torch.nn.Parameter(second.clone() if is_wide else second.bfloat16())
    with torch.no_grad():
        for _ in range(48):
            weights -= first * (weights - 3)  # type: ignore[misc]
            history.append(weights.to(second.dtype).mean())
    return torch.stack(history)


def story(params: Params) -> Story:
    problem, given, work, result = {
        "matmul": (
            "A CPU and a GPU seldom agree in every digit, so a test needs to know how large a gap "
            "is harmless.",
            Data("Two matrices", f"4 × {params.terms:,} and {params.terms:,} × 12"),
            Operation("multiply", "48 long sums", marked=True),
            Data("Outputs", (48,)),
        ),
        "cancellation": (
            "The textbook variance subtracts two nearly equal numbers, "
            "and little but their rounding is left: a *cancellation*.",
            Data("Data", (48, 1024)),
            Operation(
                "variance",
                "mean of (x − mean)²" if params.stable else "mean of x², less the mean²",
                marked=True,
            ),
            Data("Variances", (48,)),
        ),
        "solve": (
            "When equations say nearly the same thing, a tiny change in them moves their solution "
            "a long way: they are *ill-conditioned*.",
            Data("Equations", (96, 48)),
            Operation("best fit", "by QR" if params.stable else "solve(AᵀA, Aᵀb)", marked=True),
            Data("Unknowns", (48,)),
        ),
        "rollout": (
            "When each result is the next step's input, every step can magnify the rounding of "
            "the last.",
            Data("One number", "between 0 and 1"),
            Operation("48 steps", f"x = {params.rate:g} · sin(πx)", marked=True),
            Data("Its history", (48,)),
        ),
        "updates": (
            "bfloat16, or BF16, keeps under three digits, so a small update can leave a weight as "
            "it was.",
            Data("Weights", (64,)),
            Operation(
                "48 updates", f"toward 3, in {'float32' if params.stable else 'BF16'}", marked=True
            ),
            Data("Their mean at each step", (48,)),
        ),
    }[params.problem]
    return Story(problem, [[given, work, result]], "The marked step is where rounding happens.")
