"""Operations that a GPU makes out of others, in another way than the CPU does."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ulpscope.torch_internals import LINEAR_WITH_ACTIVATION, SAFE_SOFTMAX
from ulpscope.traces.capture import note_guess


def _linear_with_activation(*operands: Tensor, use_gelu: bool = False, **factors: Any) -> Tensor:
    """In a transformer layer's fast path. cuBLAS applies the GELU, and has only the tanh form."""
    product = torch.addmm(*operands, **factors)
    return functional.gelu(product, approximate="tanh") if use_gelu else product.relu_()


def _safe_softmax(input: Tensor, axis: int, dtype: torch.dtype | None = None) -> Tensor:
    """Attention's softmax, which gives zeros for a row that is wholly masked."""
    return input.softmax(axis, dtype).masked_fill_(input.isneginf().all(axis, keepdim=True), 0)


def _fused_cell(operation: Any, *args: Any, **kwargs: Any) -> Any:
    """A GPU computes the gates in one kernel. The parts that stand in for it round otherwise."""
    note_guess(operation.overloadpacket.__name__)
    return operation.decompose(*args, **kwargs)


_CELLS = torch.ops.aten.lstm_cell.default, torch.ops.aten.gru_cell.default
ROUTES: dict[Any, Any] = {
    LINEAR_WITH_ACTIVATION: _linear_with_activation,
    SAFE_SOFTMAX: _safe_softmax,
    **{cell: partial(_fused_cell, cell) for cell in _CELLS},
}
