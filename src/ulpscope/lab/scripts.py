"""Standalone scripts: a page's experiment as a program of its own.

A script prints each figure as `name: value`, under the name that it has in the page's metrics.
"""

import inspect
import re
import textwrap
from collections.abc import Iterator, Mapping
from dataclasses import asdict
from typing import Any

from ulpscope.devices.base import Device
from ulpscope.devices.catalog import EMULATED_GPUS, SHIPPED_GPU, available_devices
from ulpscope.lab.scenario import Result

_IMPORTS = """\
from __future__ import annotations

from types import SimpleNamespace

import numpy as np
import torch
from torch.nn import functional

# On some CPUs, the first call of tanh, exp or the like can lose digits if threads share it.
torch.ones(1).tanh()
"""

NO_GPU_MESSAGE = "This script needs a GPU, or ulpscope to emulate one, and found neither."

_ANY_DEVICE = "DEVICE = None"
_STAND_IN = f'STAND_IN = "{SHIPPED_GPU}"'
_NO_FIGURES = "PAGE_FIGURES = {}"

_CHOOSE_DEVICE = f"""\
{_ANY_DEVICE}  # None takes any GPU. Or name one: "cuda:1", "cpu", or "emulated"
if DEVICE is None and torch.cuda.is_available():
    DEVICE = "cuda"
if DEVICE is None and torch.backends.mps.is_available():
    DEVICE = "mps"
emulated = DEVICE in (None, "emulated")
device = torch.device("cpu" if emulated else DEVICE)
"""

_EMULATE = f'''\
{_STAND_IN}  # the GPU to emulate, or the path of a file from `ulpscope record`
if emulated:
    try:
        from ulpscope import emulate
    except ImportError:
        raise SystemExit("{NO_GPU_MESSAGE}")
    print(f"Emulating {{STAND_IN}} with ulpscope.")


def as_device():
    """With no GPU, the code in this block is computed as the stand-in would."""
    return emulate(STAND_IN) if emulated else nullcontext()


def on_device(function, *tensors):
    with as_device():
        return function(*(tensor.to(device) for tensor in tensors)).cpu()
'''

_QUOTE_THE_PAGE = f"""\
{_NO_FIGURES}
if emulated:
    print("This can't be emulated, so nothing was run. With no GPU, the page showed:")
    for name, value in PAGE_FIGURES.items():
        print(f"{{name}}: {{value}}")
    raise SystemExit(0)
as_device = nullcontext
"""

_REPORT = """\
def report(**figures):
    for name, value in figures.items():
        print(f"{name}: {value.item() if hasattr(value, 'item') else value}")
"""


def standalone_script(
    title: str,
    params: Any,
    body: str,
    using: Mapping[str, Any],
    *,
    needs_gpu: bool = True,
    can_emulate: bool = True,
) -> str:
    """A whole program around `body`.

    `body` may use `np`, `torch`, `functional`, `device`, `params` and `report(name=value)`. What
    runs on the device goes inside `with as_device():`, or through `on_device(function, *tensors)`,
    so that it can be emulated. Without `needs_gpu` there is only the CPU, and neither of those.

    `body` may also call ulpscope's own functions in `using`, a module's globals. Their source is
    copied in, with all that they call, so that the script runs the page's own code. `title` and
    `body` must hold no user's text: that belongs in `params`, which is written as literals.
    """
    imports, setup = _IMPORTS, 'device = torch.device("cpu")\n'
    if needs_gpu:
        imports = imports.replace("from types", "from contextlib import nullcontext\nfrom types")
        setup = f"{_CHOOSE_DEVICE}\n{_EMULATE if can_emulate else _QUOTE_THE_PAGE}"
    settings = "".join(f"    {name}={value!r},\n" for name, value in asdict(params).items())
    head = (
        f'"""{title}\n\nFrom ulpscope. {_needs(needs_gpu, can_emulate)}\n"""\n\n'
        f"{imports}\n{setup}\n\nparams = SimpleNamespace(\n{settings})\n"
    )
    sources = dict.fromkeys(_sources_called_by(body, using))
    return "\n\n".join([head, *sources, _REPORT, textwrap.dedent(body).strip() + "\n"])


def for_device(script: str, device: Device, result: Result) -> str:
    """The script, set to print on this machine what the page shows for `device`."""
    usual = available_devices()[0]
    if device.is_emulated:
        stand_in = device.key if device.key in EMULATED_GPUS else "recording.json"
        script = script.replace(_STAND_IN, f'STAND_IN = "{stand_in}"', 1)
    # Left to choose, the script also checks an emulated result wherever it finds a real GPU.
    if device.key != usual and not (device.is_emulated and usual in EMULATED_GPUS):
        chosen = "emulated" if device.is_emulated else device.key
        script = script.replace(_ANY_DEVICE, f'DEVICE = "{chosen}"', 1)
    figures = {"source": str(result.provenance), **result.metrics}
    quoted = "".join(f"    {name!r}: {str(value)!r},\n" for name, value in figures.items())
    return script.replace(f"\n{_NO_FIGURES}\n", f"\nPAGE_FIGURES = {{\n{quoted}}}\n", 1)


def what_it_does(script: str, device: Device) -> str:
    """In Markdown, for the page that offers the script."""
    can_emulate = "\nSTAND_IN = " in script
    needs = _needs(can_emulate or "\nPAGE_FIGURES = " in script, can_emulate)
    own = can_emulate and device.is_emulated and device.key not in EMULATED_GPUS
    return (
        f"It prints the figures under their JSON names. {needs}"
        + " Put your recording beside it, as `recording.json`." * own
    )


def _needs(needs_gpu: bool, can_emulate: bool) -> str:
    if not needs_gpu:
        return "It needs torch and numpy, and no GPU."
    if can_emulate:
        return "It needs torch, numpy, and either a GPU or ulpscope, which emulates one."
    return "It needs torch, numpy and a GPU. With no GPU, it only quotes the page."


def _sources_called_by(code: str, scope: Mapping[str, Any], own_name: str = "") -> Iterator[str]:
    for name in dict.fromkeys(re.findall(r"(?<![\w.])\w+(?=\()|(?<=on_device\()\w+", code)):
        if name != own_name and getattr(scope.get(name), "__module__", "").startswith("ulpscope"):
            source = inspect.getsource(scope[name])
            yield from _sources_called_by(source, vars(inspect.getmodule(scope[name])), name)
            yield source
