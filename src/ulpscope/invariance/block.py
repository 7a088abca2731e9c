"""The block itself: it steps in between PyTorch and its kernels, in this thread only."""

import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ulpscope import torch_internals
from ulpscope.errors import InputError
from ulpscope.invariance import functions, operations
from ulpscope.traces.agreement import is_random, plain_name
from ulpscope.traces.calls import is_dense, tensors_among

_MOST_TILE_ROWS = 4096


@dataclass
class InvarianceLog:
    """`unvouched` names the operations that ran as usual, and may depend on the batch."""

    unvouched: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        if not self.unvouched:
            return "batch_invariant() covered every operation"
        names = ", ".join(self.unvouched)
        return f"batch_invariant() can't vouch for {names}: results may still depend on the batch"


@dataclass
class _Block:
    tile_rows: int
    log: InvarianceLog
    is_innermost: bool = True

    def doubt(self, name: str) -> None:
        if name not in self.log.unvouched:
            self.log.unvouched.append(name)


_OPEN_BLOCK: ContextVar[_Block | None] = ContextVar("open_block", default=None)


@contextmanager
def batch_invariant(*, tile_rows: int = 64) -> Iterator[InvarianceLog]:
    """In the block, a sample's output has the same bits alone and anywhere in any batch.

    That includes a batch that is padded on either side, if attention masks the padding. Results
    repeat; they are no more accurate, and differ from those outside the block or on another device.

    Matrix products run in tiles of `tile_rows` rows: few suit generating token by token, and many
    suit large batches. Runs that are to agree must use the same number.

    An operation that the block can't vouch for runs as usual. It is named in a warning at the
    end, and in `unvouched` on the object that the block gives.
    """
    if type(tile_rows) is not int or not 1 <= tile_rows <= _MOST_TILE_ROWS:
        raise InputError(
            f"tile_rows must be a whole number from 1 to {_MOST_TILE_ROWS}, not {tile_rows!r}"
        )
    with _entered(tile_rows) as log:
        yield log
    if log.unvouched:
        warnings.warn(str(log), RuntimeWarning, stacklevel=3)


def kept_innermost() -> AbstractContextManager[object]:
    """Put an open block inside an emulation that has just begun.

    The innermost mode sees an operation first, and the emulator must be handed the tiles.
    """
    block = _OPEN_BLOCK.get()
    return _entered(block.tile_rows) if block else nullcontext()


@contextmanager
def _entered(tile_rows: int) -> Iterator[InvarianceLog]:
    outer, block = _OPEN_BLOCK.get(), _Block(tile_rows, InvarianceLog())
    token = _OPEN_BLOCK.set(block)
    if outer:
        outer.is_innermost = False
    try:
        with _Functions(block), _Operations(block):
            yield block.log
    finally:
        _OPEN_BLOCK.reset(token)
        if outer:
            outer.is_innermost = True
            for name in block.log.unvouched:
                outer.doubt(name)


class _Functions(TorchFunctionMode):
    def __init__(self, block: _Block) -> None:
        super().__init__()
        self._block = block

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not self._block.is_innermost:
            return func(*args, **kwargs)
        if functions.picks_order_by_shape(func, args):
            self._block.doubt(func.__name__)
        is_replaced = func in functions.OPENED or func in functions.REROUTED
        if is_replaced and torch_internals.awaits_a_subclass(types):
            return NotImplemented  # the subclass goes first, and the calls that it makes come here
        if func in functions.OPENED:
            with self:
                return functions.OPENED[func](*args, **kwargs)
        if is_replaced and "out" not in kwargs:
            inputs = tensors_among([*args, *kwargs.values()])
            if _are_dense(inputs) and all(each.numel() for each in inputs):
                return functions.REROUTED[func](*args, **kwargs)
        return func(*args, **kwargs)


class _Operations(torch_internals.DispatchMode):
    def __init__(self, block: _Block) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._block = block

    def dispatch(self, func: Any, args: Any, kwargs: Any, is_compiled: bool) -> Any:
        block = self._block
        if not block.is_innermost or operations.is_invariant(func, args, kwargs):
            return func(*args, **kwargs)
        inputs = tensors_among(args)
        if rewrite := operations.rewrite_of(func, block.tile_rows):
            if not all(each.numel() for each in inputs):
                return func(*args, **kwargs)
            is_plain = _are_dense(inputs) and _works_in_floats(inputs, kwargs.get("dtype"))
            if is_plain and (output := rewrite(*args, **kwargs)) is not None:
                return output
        # Under inference_mode, linear and conv2d arrive whole.
        elif kernel := torch_internals.kernel_made_of_parts(func, args, with_layers=False):
            with self:
                return kernel(*args, **kwargs)
        output = func(*args, **kwargs)
        outputs = tensors_among(output)
        if is_random(func) or any(x.is_floating_point() or x.is_complex() for x in outputs):
            block.doubt(plain_name(func))
        return output


def _are_dense(tensors: list[Tensor]) -> bool:
    return all(is_dense(x) and not x.is_meta for x in tensors)


def _works_in_floats(tensors: list[Tensor], dtype: torch.dtype | None) -> bool:
    if dtype and not dtype.is_floating_point:
        return False
    has_complex = any(each.is_complex() for each in tensors)
    return not has_complex and any(each.is_floating_point() for each in tensors)
