"""Which positions of a batch are real tokens. Nobody reads what a model computes at the others."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

# Keyword inputs that mark padding, and the value that marks a real token in each.
_MASKS = {"attention_mask": True, "src_key_padding_mask": False, "key_padding_mask": False}


def real_tokens_in(keywords: Mapping[str, Any]) -> Tensor | None:
    """By sample and position, if there is both padding and something else."""
    for name, marks_real in _MASKS.items():
        mask = keywords.get(name)
        if isinstance(mask, Tensor) and mask.ndim == 2:
            mask = mask.detach().cpu()
            # A mask that is added to the scores is zero on real tokens, whatever it is called.
            real = mask == 0 if (mask < 0).any() else mask.bool() == marks_real
            return real if real.any() and not real.all() else None
    return None
