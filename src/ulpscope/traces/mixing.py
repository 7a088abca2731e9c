"""Whether a low-level operation runs on a virtual GPU, on the CPU, or not at all."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ulpscope import torch_internals
from ulpscope.traces.agreement import names, plain_name
from ulpscope.traces.calls import all_tensors, tensors_among
from ulpscope.traces.residence import Placement

# These run where their first tensor is, wherever the others are.
_FOLLOW_THE_FIRST = names("""
    copy _foreach_copy resize_as is_same_size is_set_to _ctc_loss select_scatter
    slice_scatter diagonal_scatter as_strided_scatter _nested_view_from_jagged _pack_padded_sequence
""")
_INDEXING = names("""
    index index_put _index_put_impl _unsafe_index _unsafe_index_put _unsafe_masked_index
    _unsafe_masked_index_put_accumulate
""")
# A pointwise operation takes a tensor of one number from the CPU, unless it is one of these.
_REFUSE_NUMBERS = names("""
    addcdiv clamp clamp_max clamp_min equal gcd igamma igammac lcm logaddexp logaddexp2
    masked_fill native_dropout_backward nextafter
""")
# So do the operations whose names begin like these, and any arguments with the names below.
_TAKE_NUMBERS = tuple(
    names("_foreach _fused allclose dist floor_divide linspace logspace rsub soft_margin special")
)
_NUMBERS = ("value", "values")
_ONLY_FOR_FLOATS = names("""
    mm addmm bmm baddbmm addbmm mv addmv dot vdot convolution _trilinear avg_pool2d avg_pool3d
    max_pool2d_with_indices max_pool3d_with_indices
""")
_ONLY_FOR_THE_CPU = names("""
    histogram _histogramdd_bin_edges _histogramdd_from_bin_tensors _sparse_mm_reduce_impl
""")
# The CPU makes these out of other operations. A GPU has one kernel for each.
_WHOLE = names("scaled_dot_product_attention rms_norm")
_SAME_DEVICE = "Expected all tensors to be on the same device, but "


def runs_on_gpu(placement: Placement, operation: Any, args: Any, kwargs: Any) -> bool:
    """It raises where PyTorch would."""
    if (name := plain_name(operation)) == "set":
        return False  # the tensor goes wherever its new storage is
    tensors = all_tensors((*args, *kwargs.values()))
    if not tensors or name == "lift_fresh":
        return bool(placement.call_is_on_gpu)
    places = [*map(placement.holds, tensors)]
    if not any(places):
        return False
    if all(places):
        _check_kernel(name, tensors)
        return True
    if placement.call_is_on_gpu is None and torch_internals.in_backward_pass():
        return True  # a gradient's formula makes tensors of its own, which have no device yet
    return _settle(operation, args, kwargs, placement.holds)


def _check_kernel(name: str, tensors: list[Tensor]) -> None:
    """Raise if CUDA has no kernel for a call that the CPU can make."""
    if name in _ONLY_FOR_THE_CPU:
        raise NotImplementedError(
            f"Could not run 'aten::{name}' with arguments from the 'CUDA' backend."
        )
    if name not in _ONLY_FOR_FLOATS or tensors[0].is_floating_point() or tensors[0].is_complex():
        return
    if all(x.numel() for x in tensors):
        kind = tensors[0].type().rpartition(".")[2].removesuffix("Tensor")
        raise NotImplementedError(f"\"{name}_cuda\" not implemented for '{kind}'")


def _settle(operation: Any, args: Any, kwargs: Any, holds: Callable[[Tensor], bool]) -> bool:
    """Where a call with tensors on both devices runs, if at all. `holds` tells the GPU's."""
    name = plain_name(operation)
    is_in_parts = torch_internals.is_composite(operation) and name not in _WHOLE
    if is_in_parts or operation.namespace != "aten":
        return True  # each part is checked, and an extension has its own rules
    named = dict(zip(torch_internals.argument_names(operation), args, strict=False)) | kwargs
    tensors = [(key, x) for key, value in named.items() for x in tensors_among(value)]
    if name in _FOLLOW_THE_FIRST:
        return holds(tensors[0][1])
    if name in _INDEXING:
        if not holds(tensors[0][1]) and any(map(holds, tensors_among(named["indices"]))):
            raise RuntimeError(
                "indices should be either on cpu or on the same device as the indexed tensor (cpu)"
            )
        tensors = [(key, x) for key, x in tensors if key != "indices"]
    is_pointwise = torch.Tag.pointwise in operation.tags and name not in _REFUSE_NUMBERS
    takes_numbers = is_pointwise or name.startswith(_TAKE_NUMBERS)
    written = [key for _, key in torch_internals.written_arguments(operation)]
    for key, tensor in tensors:
        is_number = (takes_numbers or key in _NUMBERS) and not tensor.ndim and key not in written
        if not (holds(tensor) or is_number):
            raise RuntimeError(_complaint(operation, name, tensors, holds))
    return True


def _complaint(
    operation: Any, name: str, tensors: list[tuple[str, Tensor]], holds: Callable[[Tensor], bool]
) -> str:
    def device(tensor: Tensor) -> str:
        return "cuda:0" if holds(tensor) else "cpu"

    first = tensors[0][1]
    key, other = next(((key, x) for key, x in tensors if holds(x) != holds(first)), tensors[0])
    if name == "convolution":
        kinds = [type_name(x, holds(x)) for x in (first, other)]
        return f"Input type ({kinds[0]}) and {key} type ({kinds[1]}) should be the same"
    if torch.Tag.pointwise in operation.tags:
        return f"{_SAME_DEVICE}found at least two devices, cuda:0 and cpu!"
    return (
        f"{_SAME_DEVICE}got {key} is on {device(other)}, different from other tensors on "
        f"{device(first)} (when checking argument in method wrapper_CUDA_{name})"
    )


def type_name(tensor: Tensor, on_gpu: bool) -> str:
    """Such as "torch.cuda.FloatTensor"."""
    return tensor.type().replace("torch.", "torch.cuda.") if on_gpu else tensor.type()
