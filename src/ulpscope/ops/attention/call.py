"""`scaled_dot_product_attention`, by the backend that the GPU would pick."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention import SDPBackend

from ulpscope import torch_internals
from ulpscope.arithmetic.architectures import find_core
from ulpscope.arithmetic.formats import FORMATS
from ulpscope.ops import tensors
from ulpscope.ops.attention.kernels import Cudnn, Efficient, Flash, Kernel, Problem
from ulpscope.ops.rule import filled
from ulpscope.ops.tensors import Shape, are_aligned, are_plain, shape_text, shared_dtype, to_array
from ulpscope.traces import gpu_generator
from ulpscope.traces.calls import Call, KnownGpu, Match, Planned
from ulpscope.traces.capture import note_guess
from ulpscope.traces.rehearsal import rehearse

_CUDNN, _FLASH = SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION
_EFFICIENT, _MATH = SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH
_USUAL_ORDER = _FLASH, _EFFICIENT, _MATH, _CUDNN
_HOPPER_ORDER = _CUDNN, _FLASH, _EFFICIENT, _MATH
_FLASH_SLOTS = 2 * 132  # the blocks of threads that an H100 SXM runs at once


@dataclass(frozen=True)
class AttentionCall(Call):
    query_shape: Shape  # (batch, heads, queries, features)
    value_shape: Shape  # (batch, heads that are not shared, keys, features)
    dtype: str
    has_mask: bool
    is_causal: bool
    scale: float
    backends: tuple[SDPBackend, ...]  # those that are enabled and can do it, the preferred first
    is_usual: bool = True  # aligned, in the usual order of backends, and not for training

    def __str__(self) -> str:
        words = [f"attention of {shape_text(self.query_shape)}", f"{self.value_shape[2]} keys"]
        if self.has_mask:
            words.append("mask")
        if self.is_causal:
            words.append("causal")
        return ", ".join([*words, FORMATS[self.dtype].label])

    def plan_on(self, gpu: KnownGpu) -> Planned:
        # Before Hopper, cuDNN comes last. Before Ampere, there is only the efficient kernel.
        ranks = {"hopper": self.backends, "ampere": _USUAL_ORDER}.get(
            gpu.architecture or "", [_EFFICIENT]
        )
        backend = next((each for each in ranks if each in self.backends), self.backends[0])
        format = FORMATS["tf32" if self.dtype == "fp32" else self.dtype]
        core = find_core(gpu.architecture or "", format)
        (_, _, queries, features), (_, _, keys, width) = self.query_shape, self.value_shape
        kernel: Kernel
        if backend == _EFFICIENT:
            narrow = core and replace(core, block=min(core.block, 8))
            kernel, is_proved = Efficient(narrow, 64 if width <= 64 else 128), True
        elif backend == _FLASH:
            kernel, is_proved = Flash(core, 128 if features <= 64 else 64), not self._flash_splits()
        elif queries > 1:
            kernel, is_proved = Cudnn(core, 128), features == width
        else:
            # With more keys, cuDNN picks among several kernels by no known rule.
            is_proved = keys <= 256 and features == width <= 128
            kernel = Cudnn(core, 64 if keys <= 256 else 128, scales_first=True)
        return Planned(kernel, is_proved and self.is_usual and gpu.follows_known_rules)

    def _flash_splits(self) -> bool:
        """Whether it shares each query's keys between blocks, to keep the whole GPU busy."""
        (batch, heads, queries, features), keys = self.query_shape, self.value_shape[2]
        if queries == 1:  # heads that share their keys are then treated as queries
            heads, queries = self.value_shape[1], heads // self.value_shape[1]
        tile = 256 if features <= 64 else 128 if features <= 128 else 64
        return keys > tile and batch * heads * math.ceil(queries / 64) < 0.8 * _FLASH_SLOTS

    @np.errstate(all="ignore")
    def replay(self, plan: Kernel, operands: Any) -> Tensor:
        query, key, value, mask = operands
        batch, heads, queries, _ = self.query_shape

        def by_head(tensor: Tensor) -> Any:
            array = to_array(tensor)
            return np.repeat(array, heads // array.shape[1], 1).reshape(-1, *array.shape[2:])

        if mask is not None:
            if mask.dtype == torch.bool:  # for cuDNN, PyTorch masks with float16's least number
                hidden = -65504.0 if isinstance(plan, Cudnn) else -math.inf
                mask = torch.where(mask, query.new_zeros(()), hidden)
            mask = np.broadcast_to(to_array(mask), (batch, heads, queries, self.value_shape[2]))
        arrays = by_head(query), by_head(key), by_head(value), mask
        values = plan.attend(Problem(*arrays, self.is_causal, np.float32(self.scale), query.dtype))
        # The output is laid out as the queries are, but the efficient kernel's is token by token.
        is_by_token = isinstance(plan, Efficient) or query.stride(1) < query.stride(2)
        output = query.new_empty(batch, heads, queries, self.value_shape[3])
        if is_by_token:
            output = output.view(batch, queries, heads, -1).transpose(1, 2)
        return filled(output, values)


def _able_backends(query: Tensor, key: Tensor, value: Tensor, mask: Any, is_causal: bool) -> Any:
    (_, heads, queries, features), (_, key_heads, keys, width) = query.shape, value.shape
    cuda: Any = torch.backends.cuda
    is_half = query.itemsize == 2
    is_aligned = features % (16 // query.itemsize) == width % (16 // query.itemsize) == 0
    is_narrow = is_half and max(features, width) <= 256
    is_unmasked = mask is None and (queries == keys or not is_causal)
    return {
        _CUDNN: cuda.cudnn_sdp_enabled() and is_narrow and is_aligned and keys > 1,
        _FLASH: cuda.flash_sdp_enabled() and is_narrow and features == width and is_unmasked,
        _EFFICIENT: cuda.mem_efficient_sdp_enabled() and is_aligned and heads == key_heads,
        _MATH: cuda.math_sdp_enabled(),
    }


def _suits_fused_kernels(query: Tensor, key: Tensor, value: Tensor, mask: Any, gqa: bool) -> bool:
    if not shared_dtype(query, key, value) or {query.ndim, key.ndim, value.ndim} != {4}:
        return False
    (batch, heads, queries, features), (_, key_heads, keys, _) = query.shape, key.shape
    if mask is not None:
        fits = mask.ndim >= 2 and tensors.broadcasts_to(mask, (batch, heads, queries, keys))
        if not (fits and are_plain(query, mask)):
            return False
        if mask.dtype not in (torch.bool, query.dtype) or mask.stride(-1) != 1:
            return False
    return (
        key.shape == (batch, *value.shape[1:3], features)
        and value.shape[0] == batch
        and (heads % key_heads == 0 if gqa else heads == key_heads)
        and {query.stride(3), key.stride(3), value.stride(3)} == {1}
    )


def _read(
    query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None = None,
    dropout_p: float = 0.0, is_causal: bool = False, *, scale: float | None = None,
    enable_gqa: bool = False,
) -> Match | None:  # fmt: skip
    """None where the GPU would take the math backend, and for dropout."""
    operands = query, key, value, attn_mask
    if dropout_p or (is_causal and attn_mask is not None):
        return None
    if not _suits_fused_kernels(*operands, enable_gqa):
        return None
    order = [SDPBackend(each) for each in torch_internals.attention_backends_in_order()]
    able = _able_backends(*operands, is_causal)
    order = [each for each in order if each in able]
    # PyTorch moves cuDNN to the front when it first meets a Hopper GPU.
    backends = [
        each for each in (_HOPPER_ORDER if (*order,) == _USUAL_ORDER else order) if able[each]
    ]
    if not backends or backends[0] == _MATH:
        return None
    scale = 1 / math.sqrt(query.shape[3]) if scale is None else scale
    is_usual = are_aligned(*operands) and scale > 0
    if attn_mask is not None:
        is_usual &= attn_mask.ndim != 3 and not attn_mask.requires_grad
    shapes, dtype = (tuple(query.shape), tuple(value.shape)), shared_dtype(query) or ""
    fused = tuple(each for each in backends if each != _MATH)
    call = AttentionCall(*shapes, dtype, attn_mask is not None, is_causal, scale, fused, is_usual)
    return Match(call, operands, lambda plan: call.replay(plan, operands))


def _in_parts(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None = None,
    dropout_p: float = 0.0, is_causal: bool = False, **options: Any,
) -> Any:  # fmt: skip
    """By the math backend, where the CPU would take its own fused kernel."""
    inputs = query, key, value
    cuda: Any = torch.backends.cuda
    is_fusable = _suits_fused_kernels(*inputs, mask, options.get("enable_gqa", False))
    if not is_fusable:
        # The math backend checks little by itself: it would add an integer mask to the scores.
        rehearse(_ATTENTION, *inputs, mask, 0.0, is_causal, **options)
    is_masked_twice = is_causal and mask is not None
    is_invalid = is_masked_twice and torch_internals.REFUSES_MASK_WITH_IS_CAUSAL
    if is_invalid or not shared_dtype(*inputs):
        return _ATTENTION.decompose(*inputs, mask, dropout_p, is_causal, **options)
    # No fused kernel takes a mask whose keys are not side by side, such as T5's bias.
    is_refused = mask is not None and mask.stride(-1) > 1 and mask.shape[-1] > 1
    is_doubtful = not is_refused and (not is_fusable or dropout_p > 0)
    if query.ndim == 4 and (is_masked_twice or is_doubtful or not cuda.math_sdp_enabled()):
        note_guess("scaled_dot_product_attention")  # it is not known what a GPU picks
        if dropout_p:
            gpu_generator.lose_track()
    if mask is not None and mask.dtype == torch.bool:
        mask = torch.where(mask, query.new_zeros(()), -math.inf)
    if mask is not None and is_causal:  # the fused kernels take both, and the math backend does not
        is_later = query.new_ones(query.shape[-2], key.shape[-2], dtype=torch.bool).triu(1)
        mask, is_causal = torch.where(is_later, -math.inf, mask), False
    return torch_internals.attention_in_parts(*inputs, mask, dropout_p, is_causal, **options)


_ATTENTION = torch.ops.aten.scaled_dot_product_attention.default
READERS = {_ATTENTION: _read}
ROUTES = {_ATTENTION: _in_parts}
