"""Operations that a GPU makes out of others, in another way than the CPU does."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ulpscope.torch_internals import LINEAR_WITH_ACTIVATION


def _linear_with_activation(*operands: Tensor, use_gelu: bool = False, **factors: Any) -> Tensor:
    """In a transformer layer's fast path. cuBLAS applies the GELU, and has only the tanh form."""
    product = torch.addmm(*operands, **factors)
    return functional.gelu(product, approximate="tanh") if use_gelu else product.relu_()


ROUTES = {LINEAR_WITH_ACTIVATION: _linear_with_activation}
