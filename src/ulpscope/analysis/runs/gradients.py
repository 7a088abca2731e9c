"""Where the backward pass of a trace starts."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ulpscope.analysis.runs.keeping import boundary_tensors, is_dense
from ulpscope.errors import InputError, one_line

Loss = Callable[[Any], Tensor]


def starting_gradients(
    output: Any, backward: bool | Loss, real_tokens: Tensor | None
) -> tuple[list[Tensor], list[Tensor], str]:
    """The tensors that the backward pass starts from, their gradients, and that loss in words."""
    if callable(backward):
        try:
            loss = backward(output)
        except Exception as error:
            raise InputError(f"the function given as backward failed: {one_line(error)}") from error
        if not isinstance(loss, Tensor) or loss.numel() != 1 or not loss.requires_grad:
            raise InputError("backward must return one number that depends on the model's weights")
        return [loss], [torch.ones_like(loss)], "a given function"
    tracked = [x for x in boundary_tensors(output).values() if x.requires_grad and is_dense(x)]
    if not tracked:
        raise InputError("backward=True needs an output that depends on a trainable weight")
    if losses := [x for x in tracked if x.ndim == 0]:
        return losses[:1], [torch.ones_like(losses[0])], "the model's own loss"
    shapes = ", ".join(str(list(x.shape)) for x in tracked)
    factors = [_fixed_factors(x, real_tokens) for x in tracked]
    return tracked, factors, f"a weighted sum of outputs of shape {shapes}"


def _fixed_factors(output: Tensor, real_tokens: Tensor | None) -> Tensor:
    """A plain sum would not do: that of a softmax is constant, so all its gradients are zero."""
    # These are the same on any machine, and exact in every format down to BF16.
    drawn = np.random.default_rng(0).integers(-64, 65, output.shape, np.int8)
    factors = torch.from_numpy(drawn) / 64
    if real_tokens is not None and output.shape[:2] == real_tokens.shape:
        factors[~real_tokens] = 0
    return factors.to(output.dtype).to(output.device)
