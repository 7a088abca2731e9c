"""Random tensors from NumPy, whose bits are the same on every machine. Scripts copy these."""

import numpy as np
import torch


def normal(rng: np.random.Generator, *shape: int) -> torch.Tensor:
    return torch.from_numpy(rng.standard_normal(shape, dtype=np.float32))


def default_weights(rng: np.random.Generator, fan_in: int, *shape: int) -> torch.Tensor:
    """Uniform within ±1/sqrt(fan_in), as PyTorch initialises Linear and Conv2d."""
    return torch.from_numpy((rng.uniform(-1, 1, shape) / np.sqrt(fan_in)).astype(np.float32))
