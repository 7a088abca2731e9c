"""The settings that are flipped, from the smallest change to the most sweeping."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from ulpscope.analysis.runs.running import Inputs
from ulpscope.nested import tensors_in
from ulpscope.torch_internals import is_scripted
from ulpscope.traces.flags import Flags, cpu_precisions, matmul_precision
from ulpscope.traces.values import copied


@dataclass(frozen=True)
class Change:
    name: str  # stable: reports store it
    label: str
    code: str
    flag: tuple[str, bool] | None = None  # the field of `Flags` that it sets
    layer: str | None = None  # the one that it runs in float32


EVAL = Change("eval", "evaluation mode", "model.eval()")
CONV_TF32 = Change(
    "conv-tf32", "conv TF32 off", "torch.backends.cudnn.allow_tf32 = False", ("conv_tf32", False)
)
RNN_TF32 = Change("rnn-tf32", "RNN TF32 off", CONV_TF32.code, ("rnn_tf32", False))
MATMUL_TF32 = Change(
    "matmul-tf32",
    "matmul TF32 off",
    "torch.backends.cuda.matmul.allow_tf32 = False",
    ("matmul_tf32", False),
)
REDUCTIONS = Change(
    "reductions",
    "reduced-precision reductions off",
    "torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction = False\n"
    "torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False",
    ("reduced_precision_reduction", False),
)
DETERMINISTIC = Change(
    "deterministic",
    "deterministic algorithms",
    "torch.use_deterministic_algorithms(True, warn_only=True)",
    ("deterministic", True),
)
CONTIGUOUS = Change(
    "contiguous",
    "contiguous layout",
    "for module in model.modules():\n"
    "    for weight in module.parameters(recurse=False):\n"
    "        weight.data = weight.data.contiguous()\n"
    "    module.register_forward_pre_hook(\n"
    "        lambda _, args: tuple(x.contiguous() if torch.is_tensor(x) else x for x in args)\n"
    "    )",
)
NO_CUDNN = Change("cudnn", "cuDNN off", "torch.backends.cudnn.enabled = False", ("cudnn", False))
BATCH_OF_ONE = Change(
    "batch-of-one",
    "a batch of one",
    "outputs = [model(sample) for sample in x.split(1, dim={batch_dim})]  # split every input",
)
FLOAT32 = Change("float32", "float32 weights and inputs", "model.float()  # and x = x.float()")
AUTOCAST = Change(
    "autocast",
    "autocast off",
    "# Remove any torch.autocast inside the model too.\n"
    'with torch.autocast("cuda", enabled=False):\n'
    "    output = model(x)",
)
FAST_PATH = Change(
    "fast-path", "the transformer's fast path off", "torch.backends.mha.set_fastpath_enabled(False)"
)

TF32_CHANGES = (CONV_TF32, RNN_TF32, MATMUL_TF32)
PRECISION_CHANGES = (*TF32_CHANGES, REDUCTIONS, AUTOCAST, FLOAT32)
FLIPS = (*TF32_CHANGES, REDUCTIONS, DETERMINISTIC, CONTIGUOUS, NO_CUDNN, BATCH_OF_ONE)


def flags_with(flags: Flags, changes: Sequence[Change]) -> Flags:
    return replace(flags, **dict(change.flag for change in changes if change.flag))


def code_for(changes: Sequence[Change], batch_dim: int | None) -> str:
    """Lines that make these changes in the caller's process, as its flags stand.

    PyTorch has two ways to set TF32, and its getters raise once they disagree. So each flag is
    turned off in the way that it was turned on.
    """
    backends: Any = torch.backends
    lines = []
    for change in changes:
        code = change.code.replace("{batch_dim}", str(batch_dim))
        if change is MATMUL_TF32 and "matmul" in cpu_precisions():
            code = 'torch.set_float32_matmul_precision("highest")'
        elif change is MATMUL_TF32 and matmul_precision() is None:
            code = 'torch.backends.cuda.matmul.fp32_precision = "ieee"'
        elif change in (CONV_TF32, RNN_TF32) and backends.cudnn.fp32_precision == "tf32":
            # allow_tf32 = False only clears a setting, which then inherits "tf32" again.
            code += '\ntorch.backends.cudnn.fp32_precision = "ieee"'
        lines.append(code)
    return "\n".join(dict.fromkeys(lines))


def layer_in_float32(name: str, dtype: torch.dtype) -> Change:
    code = (
        "def cast(x, dtype):\n"
        "    return x.to(dtype) if torch.is_tensor(x) and x.is_floating_point() else x\n"
        f"layer = model.get_submodule({name!r}).float()\n"
        "layer.register_forward_pre_hook(lambda _, xs: tuple(cast(x, torch.float32) for x in xs))\n"
        f"layer.register_forward_hook(lambda _, xs, output: cast(output, {dtype}))"
    )
    return Change("layer-float32", f"layer '{name}' in float32", code, layer=name)


def widen_layer(layer: nn.Module, dtype: torch.dtype) -> None:
    """What the code of `layer_in_float32` does."""

    def cast(x: Any, to: torch.dtype) -> Any:
        return x.to(to) if isinstance(x, Tensor) and x.is_floating_point() else x

    layer.float().register_forward_pre_hook(lambda _, xs: tuple(cast(x, torch.float32) for x in xs))
    layer.register_forward_hook(lambda _, xs, output: cast(output, dtype))


@contextmanager
def contiguous(model: nn.Module, _trace: object = None) -> Iterator[Callable[..., Any]]:
    """What the code of `CONTIGUOUS` does, for one block."""

    def on_entry(_module: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
        return tuple(x.contiguous() if isinstance(x, Tensor) else x for x in args)

    with ExitStack() as undo:
        for weight in model.parameters():
            undo.callback(setattr, weight, "data", weight.data)
            weight.data = weight.data.contiguous()
        for module in model.modules():
            if not is_scripted(module):
                undo.callback(module.register_forward_pre_hook(on_entry).remove)
        yield model


def last_sample(inputs: Inputs, dim: int) -> tuple[Inputs, int] | None:
    """The inputs cut to their last sample along `dim`, and the batch size, if that is over one."""
    sizes = [tensor.shape[dim] for tensor in tensors_in(inputs) if tensor.ndim > dim]
    if not sizes or sizes[0] < 2:
        return None

    def cut(tensor: Tensor) -> Tensor:
        in_batch = tensor.ndim > dim and tensor.shape[dim] == sizes[0]
        return tensor.narrow(dim, -1, 1) if in_batch else tensor

    return copied(inputs, cut), sizes[0]
