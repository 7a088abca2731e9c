"""Numba, set up for this project, and the few machine operations that it does not expose."""

from collections.abc import Callable
from functools import cache
from typing import Any, TypeVar, cast

import numba
from numba import types
from numba.extending import intrinsic

from ulpscope.arithmetic.kernel_cache import cache_for

F = TypeVar("F", bound=Callable[..., Any])


def compiled(function: F, **options: bool) -> F:
    """Compile without the GIL. Numba's own parallel mode aborts under concurrent calls."""
    kernel = numba.njit(function, nogil=True, error_model="numpy", **options)
    kernel._cache = cache_for(function)
    return cast(F, kernel)


def inner_loop(function: F) -> F:
    """Compile a function that makes no new array, so that Numba need not count references.

    Counting them for every slice and argument takes longer than a short dot product.
    """
    return compiled(function, _nrt=False)


@cache
def ufunc(function: Callable[..., Any], signature: str) -> Any:
    """Compile a function of single values into a NumPy ufunc."""
    vectorized = numba.vectorize(function)
    vectorized._dispatcher.cache = cache_for(function)
    vectorized.add(signature)
    vectorized.disable_compile()
    return vectorized.ufunc


def _instruction(signature: Any, emit: Callable[..., Any]) -> tuple[Any, Callable[..., Any]]:
    def generate(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        return emit(builder, context.get_value_type(signature.return_type), *arguments)

    return signature, generate


def _unary(signature: Any, emit: Callable[..., Any]) -> Any:
    return intrinsic(lambda _, x: _instruction(signature, emit))


_f32, _i32 = types.float32, types.int32

fma: Any = intrinsic(
    lambda _, a, b, c: _instruction(_f32(_f32, _f32, _f32), lambda ir, _, *xs: ir.fma(*xs))
)
bits_of = _unary(_i32(_f32), lambda ir, to, x: ir.bitcast(x, to))
float_of = _unary(_f32(_i32), lambda ir, to, x: ir.bitcast(x, to))
