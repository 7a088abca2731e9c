"""Functions of single values. A GPU computes each in float32, and rounds once to the dtype.

Python's numbers act as float32 in these formulas, as they do in PyTorch's kernels.
"""

import math
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ulpscope.arithmetic import functions
from ulpscope.arithmetic.array_operations import fma, where
from ulpscope.arithmetic.formats import Floats
from ulpscope.arithmetic.functions import erf, exp, expm1, log1p, power, tanh
from ulpscope.arithmetic.special_unit import rsqrt
from ulpscope.ops.rule import by_rule, filled, rounded
from ulpscope.ops.tensors import DTYPE_NAMES, are_plain, memory_order, to_array, with_arrays
from ulpscope.traces.agreement import plain_name
from ulpscope.traces.calls import Match, tensors_among
from ulpscope.traces.capture import Reader

aten = torch.ops.aten
_CHUNK = 1 << 16  # values at a time, so that a formula's temporary arrays stay in the cache
_LARGEST_FLOAT32 = torch.finfo(torch.float32).max
OWN_FORMULA = "CUDA's own formula, in float32"
_FUSED = "one fused multiply-add in float32"


def _gelu(x: Floats, approximate: str = "none") -> Floats:
    if approximate == "none":
        return x * 0.5 * (1 + erf(x * math.sqrt(0.5)))
    return 0.5 * x * (1 + tanh(math.sqrt(2 / math.pi) * fma(0.044715, x * x * x, x)))


def _elu(x: Floats, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Floats:
    return where(x > 0, x * scale, expm1(x * input_scale) * (np.float32(alpha) * scale))


def _softplus(x: Floats, beta: float = 1, threshold: float = 20) -> Floats:
    return where(x * beta > threshold, x, log1p(exp(x * beta)) / beta)


def lerp(start: Floats, end: Floats, weight: float) -> Floats:
    if abs(np.float32(weight)) < 0.5:
        return fma(weight, end - start, start)
    return fma(start - end, 1 - np.float32(weight), end)


def add_product(x: Floats, a: Floats, b: Floats, value: float = 1) -> Floats:
    return fma(a, b, x) if value == 1 else fma(value, a * b, x)


def add_quotient(x: Floats, a: Floats, b: Floats, value: float = 1) -> Floats:
    return fma(value, a / b, x)


def times_reciprocal(x: Floats, divisor: float) -> Floats:
    return x * np.float32(1 / np.float64(divisor))


def _power(x: Any, y: Any, dtype: torch.dtype) -> Floats:
    """Common exponents have kernels of their own, which multiply in the tensor's dtype."""
    if isinstance(y, np.ndarray) or y not in (0.5, -0.5, -1, 2, 3, -2, 1):
        return power(*np.broadcast_arrays(rounded(x, dtype), rounded(y, dtype)))
    if y in (2, 3, -2):
        square = x * x if y == 2 else rounded(x * x, dtype)
        return np.asarray(square if y == 2 else square * x if y == 3 else 1 / square)
    return np.asarray(np.sqrt(x) if y == 0.5 else rsqrt(x) if y == -0.5 else x if y == 1 else 1 / x)


ADDITIONS: dict[str, Callable[..., Any]] = {
    "add": lambda x, y, alpha=1: fma(alpha, y, x),
    "sub": lambda x, y, alpha=1: fma(-alpha, y, x),
    "rsub": lambda x, y, alpha=1: fma(-alpha, x, y),
}
_FORMULAS: dict[Any, Callable[..., Any]] = {
    aten.exp.default: exp,
    aten.exp2.default: functions.exp2,
    aten.expm1.default: expm1,
    aten.log.default: functions.log,
    aten.log1p.default: log1p,
    aten.sin.default: functions.sin,
    aten.cos.default: functions.cos,
    aten.erf.default: erf,
    aten.tanh.default: tanh,
    aten.sqrt.default: np.sqrt,  # correctly rounded, which the CPU's is not in every build
    aten.rsqrt.default: rsqrt,
    aten.sigmoid.default: lambda x: 1 / (1 + exp(-x)),
    aten.silu.default: lambda x: x / (1 + exp(-x)),
    aten.gelu.default: _gelu,
    aten.mish.default: lambda x: x * tanh(log1p(exp(x))),
    aten.softplus.default: _softplus,
    aten.elu.default: _elu,
    aten.leaky_relu.default: lambda x, slope=0.01: where(x > 0, x, x * slope),
    aten.hardsigmoid.default: lambda x: np.clip(x + 3, 0, 6) * (1 / 6),
    aten.hardswish.default: lambda x: x * np.clip(x + 3, 0, 6) * (1 / 6),
    aten.addcmul.default: add_product,
    aten.addcdiv.default: add_quotient,
    aten.lerp.Scalar: lerp,
}


def by_formula(
    operation: Any, formula: Callable[..., Any], rule: str, /, *args: Any, **kwargs: Any
) -> Match | None:
    """The formula takes the operation's arguments, with arrays for tensors."""
    tensors, name = tensors_among(args), operation.overloadpacket.__name__
    dtype = _result_dtype(args, tensors, name)
    if dtype not in DTYPE_NAMES or not are_plain(*tensors):
        return None
    if kwargs.get("approximate", "none") not in ("none", "tanh"):  # PyTorch refuses
        return None
    if any(map(_is_beyond_float32, (*args, *kwargs.values()))):
        return None

    def emulated() -> Tensor:
        first = tensors[0]
        are_alike = all(
            (x.shape, x.stride(), x.dtype) == (first.shape, first.stride(), dtype) for x in tensors
        )
        if are_alike and first.is_contiguous() and first.ndim and first.numel() <= _CHUNK:
            return filled(torch.empty_like(first), formula(*with_arrays(args), **kwargs))
        output = _laid_out_for(tensors, dtype, is_contiguous=operation is aten.pow.Scalar)
        flat = [_flattened(x, output) if isinstance(x, Tensor) else x for x in args]
        values = np.empty(output.numel(), np.float32)
        for at in range(0, len(values), _CHUNK):
            chunks = (x[at : at + _CHUNK] if isinstance(x, np.ndarray) else x for x in flat)
            values[at : at + _CHUNK] = formula(*chunks, **kwargs)
        filled(output.as_strided((len(values),), (1,)), values)
        return output

    # A tensor of one number may have been on the CPU, and a GPU then takes it as a plain number.
    is_proved = all(x.ndim or x.dtype == dtype for x in tensors)
    return by_rule(name, rule, tuple(tensors), emulated, is_proved=is_proved, dtype=dtype)


def _is_beyond_float32(number: Any) -> bool:
    """PyTorch refuses some such numbers, and takes others as infinite."""
    if isinstance(number, float):
        return _LARGEST_FLOAT32 < abs(number) < math.inf
    return isinstance(number, complex)


def _laid_out_for(operands: Any, dtype: torch.dtype | None, *, is_contiguous: bool) -> Tensor:
    """An output that lies in memory as it would for any other operation on these tensors.

    If their shapes don't broadcast, this raises PyTorch's own error.
    """
    layout = torch.contiguous_format if is_contiguous else torch.preserve_format
    return torch.empty_like(reduce(torch.mul, operands), dtype=dtype, memory_format=layout)


def _flattened(operand: Tensor, output: Tensor) -> Floats:
    """The operand's value for each of the output's, in the order of the output's memory."""
    array = to_array(operand.to(output.dtype))
    whole = array if array.shape == output.shape else np.broadcast_to(array, output.shape)
    return whole.transpose(memory_order(output)).reshape(-1)


def _result_dtype(args: Any, tensors: list[Tensor], name: str) -> torch.dtype | None:
    dtypes = {x.dtype for x in tensors}
    if len(dtypes) == 1 and tensors[0].is_floating_point():
        return tensors[0].dtype
    if len(args) > 1 and name in ("add", "sub", "rsub", "mul", "div", "pow"):
        dtype = torch.result_type(*args[:2])
        is_whole = not (dtype.is_floating_point or dtype.is_complex)
        return torch.get_default_dtype() if name == "div" and is_whole else dtype
    return None


def _has_number_and_half(*args: Any) -> bool:
    """The CPU may round the number to half precision first. A GPU does not."""
    tensors = tensors_among(args)
    return len(tensors) == 1 and tensors[0].itemsize == 2


def _is_boolean(value: Any) -> bool:
    return value.dtype == torch.bool if isinstance(value, Tensor) else isinstance(value, bool)


def _read_addition(operation: Any, *args: Any, **kwargs: Any) -> Match | None:
    alpha = args[2] if len(args) > 2 else kwargs.get("alpha", 1)
    if alpha == 1 and not _has_number_and_half(*args):
        return None
    is_subtraction = operation.overloadpacket is not aten.add
    if _is_boolean(alpha) or (is_subtraction and any(map(_is_boolean, args))):  # PyTorch refuses
        return None
    return by_formula(operation, ADDITIONS[plain_name(operation)], _FUSED, *args, **kwargs)


def _read_product(operation: Any, *args: Any) -> Match | None:
    if not _has_number_and_half(*args):
        return None
    return by_formula(operation, np.multiply, "a product in float32", *args)


def _read_quotient(operation: Any, *args: Any) -> Match | None:
    if isinstance(args[1], Tensor):
        return None
    return by_formula(operation, times_reciprocal, "a product with the divisor's reciprocal", *args)


def _read_power(operation: Any, *args: Any) -> Match | None:
    formula = partial(_power, dtype=torch.result_type(*args))
    return by_formula(operation, formula, OWN_FORMULA, *args)


def readers_of(formulas: dict[Any, Callable[..., Any]]) -> dict[Any, Reader]:
    return {each: partial(by_formula, each, formulas[each], OWN_FORMULA) for each in formulas}


_OPERATORS: dict[Reader, tuple[Any, ...]] = {
    _read_addition: (
        *(aten.add.Tensor, aten.sub.Tensor, aten.rsub.Tensor),
        *(aten.add.Scalar, aten.sub.Scalar, aten.rsub.Scalar),
    ),
    _read_product: (aten.mul.Tensor, aten.mul.Scalar),
    _read_quotient: (aten.div.Tensor, aten.div.Scalar),
    _read_power: (aten.pow.Tensor_Scalar, aten.pow.Tensor_Tensor, aten.pow.Scalar),
}
READERS = readers_of(_FORMULAS) | {
    each: partial(read, each) for read, operations in _OPERATORS.items() for each in operations
}
