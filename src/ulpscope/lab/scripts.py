"""Standalone scripts: a page's experiment for someone who has only torch and numpy.

A script prints each figure as `name: value`, under the name that it has in the page's metrics.
"""

import inspect
import re
import textwrap
from collections.abc import Iterator, Mapping
from dataclasses import asdict
from typing import Any

_IMPORTS = """\
from __future__ import annotations

from types import SimpleNamespace

import numpy as np
import torch
from torch.nn import functional

DEVICE = None  # or name one, such as "cuda:1" or "cpu"
if DEVICE is None and torch.cuda.is_available():
    DEVICE = "cuda"
if DEVICE is None and torch.backends.mps.is_available():
    DEVICE = "mps"
"""

NO_GPU_MESSAGE = "This script needs a GPU, and PyTorch found none."

_STOP_WITHOUT_GPU = f"""\
if DEVICE is None:
    print("{NO_GPU_MESSAGE}")
    raise SystemExit(0)
device = torch.device(DEVICE)
"""
_FALL_BACK_TO_CPU = 'device = torch.device(DEVICE or "cpu")\n'

_REPORT = """\
def report(**figures):
    for name, value in figures.items():
        print(f"{name}: {value.item() if hasattr(value, 'item') else value}")
"""


def standalone_script(
    title: str, params: Any, body: str, using: Mapping[str, Any], *, needs_gpu: bool = True
) -> str:
    """A whole program around `body`.

    `body` may use `np`, `torch`, `functional`, `device`, `params` and `report(name=value)`.
    It may also call ulpscope's own functions in `using`, a module's globals. Their source is copied
    in, with all that they call, so that the script runs the page's own code. `title` and `body`
    must hold no user's text: that belongs in `params`, which is written as literals.
    """
    settings = "".join(f"    {name}={value!r},\n" for name, value in asdict(params).items())
    head = (
        f'"""{title}\n\nFrom ulpscope. It needs only torch and numpy.\n"""\n\n'
        f"{_IMPORTS}{_STOP_WITHOUT_GPU if needs_gpu else _FALL_BACK_TO_CPU}\n"
        f"params = SimpleNamespace(\n{settings})\n"
    )
    sources = dict.fromkeys(_sources_called_by(body, using))
    return "\n\n".join([head, *sources, _REPORT, textwrap.dedent(body).strip() + "\n"])


def _sources_called_by(code: str, scope: Mapping[str, Any], own_name: str = "") -> Iterator[str]:
    for name in dict.fromkeys(re.findall(r"(?<![\w.])(\w+)\(", code)):
        if name != own_name and getattr(scope.get(name), "__module__", "").startswith("ulpscope"):
            source = inspect.getsource(scope[name])
            yield from _sources_called_by(source, vars(inspect.getmodule(scope[name])), name)
            yield source
