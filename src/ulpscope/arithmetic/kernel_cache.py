"""Numba's cache on disk, keyed on all that a kernel is compiled from, and never a reason to fail.

A kernel has the code of the functions that it calls built in, yet Numba looks for changes only in
the kernel's own file. This module leans on Numba's private classes.
"""

import hashlib
import inspect
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import llvmlite
import numba
from numba.core.caching import FunctionCache, IndexDataCacheFile, NullCache


def cache_for(function: Callable[..., Any]) -> Any:
    try:
        return _KernelCache(function)
    except (RuntimeError, OSError):  # no cache folder is writable, or the sources are not files
        return NullCache()


class _KernelCache(FunctionCache):  # type: ignore[misc]
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)
        # The digest goes into the files' names. Numba writes its index before the code, so after
        # a failed write a new index would otherwise point at old code of the same name.
        digest = _digest(Path(inspect.getfile(function)))
        self._stem = f"{self._impl.filename_base}.{digest}"
        self._cache_file = IndexDataCacheFile(self.cache_path, self._stem, digest)

    def load_overload(self, signature: Any, context: Any) -> Any:
        with suppress(OSError):
            return super().load_overload(signature, context)
        return None

    def save_overload(self, signature: Any, kernel: Any) -> None:
        with suppress(OSError):  # on a full disk, the next process compiles the kernel again
            super().save_overload(signature, kernel)
            self._remove_outdated_files()

    def _remove_outdated_files(self) -> None:
        for path in Path(self.cache_path).glob(f"{self._impl.filename_base}.*"):
            if not path.name.startswith(self._stem):
                path.unlink()


@cache
def _digest(own_file: Path) -> str:
    """Of the compiler's version, the kernel's own file, and the code and tables in this package."""
    package = Path(__file__).parent
    digest = hashlib.sha256(f"{numba.__version__} {llvmlite.__version__}".encode())
    for path in (own_file, *sorted(package.rglob("*.py")), *sorted(package.rglob("*.json"))):
        digest.update(hashlib.sha256(path.read_bytes()).digest())
    return digest.hexdigest()[:16]
