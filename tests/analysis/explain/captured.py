"""Calls captured on a real H200, with the outputs that it gave."""

import json
from functools import cache
from pathlib import Path

import numpy as np
import torch

DATA = Path(__file__).parents[2] / "data"
CASES = json.loads((DATA / "operations.json").read_text())["cases"]


@cache
def _arrays():
    return dict(np.load(DATA / "operations.npz"))


def arguments_of(case):
    """Keyword arguments for `explain`, with tensors of their own."""
    dtype, arrays = getattr(torch, case["dtype"]), _arrays()
    tensors = {
        name: torch.tensor(arrays[key], dtype=dtype)
        for name in ("output", "input", "weight", "bias")
        if (key := f"{case['name']}/{name}") in arrays
    }
    options = {n: case[n] for n in ("stride", "padding", "dilation", "groups") if n in case}
    return {"op": case["op"], **tensors, **options}
