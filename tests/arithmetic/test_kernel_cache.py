"""Each run is a new process, on a copy of `arithmetic/` that the test may edit."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from ulpscope import arithmetic

# One kernel and one ufunc, each outside the file that defines `fma`.
PROGRAM = """
import resource, sys
import numpy as np
from ulpscope.arithmetic import array_operations, jit

@jit.compiled
def kernel(a, b, c):
    return jit.fma(a, b, c)

if sys.argv[1:]:
    resource.setrlimit(resource.RLIMIT_FSIZE, (int(sys.argv[1]),) * 2)
numbers = np.float32([2, 3, 5])
print(int(kernel(*numbers)), int(array_operations.fma(*numbers)))
"""


@pytest.fixture
def folder(tmp_path):
    copy = tmp_path / "ulpscope" / "arithmetic"
    shutil.copytree(arithmetic.__path__[0], copy, ignore=shutil.ignore_patterns("__pycache__"))
    (tmp_path / "ulpscope" / "__init__.py").touch()
    (tmp_path / "program.py").write_text(PROGRAM)
    return tmp_path


def run(folder, largest_file=None):
    command = [sys.executable, "-B", folder / "program.py"]
    command += [] if largest_file is None else [str(largest_file)]
    environment = os.environ | {"NUMBA_CACHE_DIR": str(folder / "cache")}
    return [int(word) for word in subprocess.check_output(command, env=environment).split()]


def cached(folder, pattern):
    return {path: path.stat() for path in (folder / "cache").rglob(pattern)}


def reverse_the_arguments_of_fma(folder):
    source = Path(folder, "ulpscope", "arithmetic", "jit.py")
    source.write_text(source.read_text().replace("ir.fma(*xs)", "ir.fma(*xs[::-1])"))


def test_kernels_are_reused_until_a_function_that_they_call_changes(folder):
    assert run(folder) == [2 * 3 + 5] * 2
    first = {path: status.st_mtime_ns for path, status in cached(folder, "*.nbc").items()}
    assert len(first) == 2
    assert run(folder) == [2 * 3 + 5] * 2
    assert {path: status.st_mtime_ns for path, status in cached(folder, "*.nbc").items()} == first
    reverse_the_arguments_of_fma(folder)
    assert run(folder) == [5 * 3 + 2] * 2
    assert len(cached(folder, "*.nbc")) == 2


def test_a_full_disk_neither_raises_nor_revives_an_old_kernel(folder):
    assert run(folder, largest_file=0) == [2 * 3 + 5] * 2
    assert not cached(folder, "*.nb?")
    run(folder)
    index_size = max(status.st_size for status in cached(folder, "*.nbi").values())
    code_size = min(status.st_size for status in cached(folder, "*.nbc").values())
    assert index_size < code_size
    reverse_the_arguments_of_fma(folder)
    # There is room for the new index, but not for the code that it names.
    assert run(folder, largest_file=(index_size + code_size) // 2) == [5 * 3 + 2] * 2
    assert run(folder) == [5 * 3 + 2] * 2
