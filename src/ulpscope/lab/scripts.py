"""Standalone scripts: a page's experiment as a plain PyTorch program.

A script prints each figure as `name: value`, under the name that it has in the page's metrics.
"""

import inspect
import textwrap
from collections.abc import Callable, Iterator, Mapping
from dataclasses import asdict
from symtable import SymbolTable, symtable
from types import SimpleNamespace
from typing import Any

import torch

from ulpscope.devices.base import Device
from ulpscope.devices.catalog import EMULATED_GPUS, available_devices
from ulpscope.lab.runs import Run
from ulpscope.lab.scenario import Scenario

_IMPORTS = """\
from __future__ import annotations

from types import SimpleNamespace
{others}
import numpy as np
import torch
from torch.nn import functional

# On some CPUs, the first call of tanh, exp or the like can lose digits if threads share it.
torch.ones(1).tanh()
"""

_RUN_ON_CUDA = "Run this with `python` on a GPU, and with `ulpscope exec` without one."
_RUN_ANYWHERE = "Run this with `python`."
_ON_CUDA = 'device = torch.device("cuda")'

_GIVEN = {"SimpleNamespace", "np", "torch", "functional", "params", "device"}


def report(**figures: Any) -> None:
    for name, value in figures.items():
        print(f"{name}: {value.item() if hasattr(value, 'item') else value}")


def measure(run: Run, device: torch.device) -> SimpleNamespace:
    """Call the run's function on the GPU, on the CPU, and in float64 for the exact answer."""
    torch.backends.cudnn.allow_tf32 = run.conv_tf32
    torch.backends.cuda.matmul.allow_tf32 = run.matmul_tf32
    output = run.function(*(x.to(device, run.dtype or x.dtype) for x in run.inputs)).cpu()
    exact = run.function(*(x.double() for x in run.inputs))
    return SimpleNamespace(run=run, output=output, cpu=run.function(*run.inputs), exact=exact)


def script_of(scenario: Scenario[Any], params: Any) -> str:
    """The source of the scenario's `runs` and `figures` as a program, or else its own script."""
    if not (scenario.runs and scenario.figures):
        assert scenario.script is not None
        return scenario.script(params)
    runs, figures = scenario.runs.__name__, scenario.figures.__name__
    body = (
        f"measured = (measure(run, device) for run in {runs}(params))\n"
        f"report(**{figures}(params, measured))"
    )
    using = {runs: scenario.runs, figures: scenario.figures, "measure": measure}
    return standalone_script(scenario.question, params, body, using)


def script_around(
    function: Callable[..., Any], params: Any, title: str, *, needs_gpu: bool = True
) -> str:
    """A program that prints the figures from a plain `function(params, device)`."""
    call = f"{function.__name__}(params, {'device' if needs_gpu else repr('cpu')})"
    using = {function.__name__: function}
    return standalone_script(title, params, f"report(**{call})", using, needs_gpu=needs_gpu)


def standalone_script(
    title: str, params: Any, body: str, using: Mapping[str, Any], *, needs_gpu: bool = True
) -> str:
    """A whole program around `body`.

    `body` may use `np`, `torch`, `functional`, `params` and `report(name=value)`. With `needs_gpu`,
    it moves the GPU's tensors to `device`.

    `body` may also use ulpscope's own functions in `using`, a module's globals. Their source is
    copied in, with all that they use, so that the script runs the page's own code. `title` and
    `body` must hold no user's text: that belongs in `params`, which is written as literals.
    """
    how, setup = (_RUN_ON_CUDA, f"{_ON_CUDA}\n") if needs_gpu else (_RUN_ANYWHERE, "")
    settings = "".join(f"    {name}={value!r},\n" for name, value in asdict(params).items())
    body = textwrap.dedent(body).strip() + "\n"
    needed = list(_definitions_behind(body, {**using, "report": report}, set(_GIVEN)))
    imports = sorted(each for each in needed if each.startswith(("import ", "from ")))
    start = _IMPORTS.format(others="".join(f"{line}\n" for line in imports))
    head = f'# {how}\n"""{title}"""\n\n{start}\n{setup}params = SimpleNamespace(\n{settings})\n'
    return "\n\n".join([head, *(each for each in needed if each not in imports), body])


def for_device(script: str, device: Device) -> str:
    """The script, set to print on this machine what the page shows for `device`."""
    if device.is_emulated and device.key != available_devices()[0]:
        is_named = device.key in EMULATED_GPUS
        option = f"--device {device.key}" if is_named else "--recording YOUR_FILE"
        return script.replace("`ulpscope exec`", f"`ulpscope exec {option}`", 1)
    if device.is_emulated or device.key == "cuda:0":
        return script
    if device.torch_device.type != "cuda":
        script = script.replace(_RUN_ON_CUDA, _RUN_ANYWHERE, 1)
    return script.replace(_ON_CUDA, f'device = torch.device("{device.key}")', 1)


def what_it_does(script: str) -> str:
    """In Markdown, for the page that offers the script."""
    how = script.partition("\n")[0].removeprefix("# ")
    return f"It needs torch and numpy, and prints the figures under their JSON names. {how}"


def _definitions_behind(code: str, scope: Mapping[str, Any], seen: set[str]) -> Iterator[str]:
    """The source of what `code` uses from ulpscope, and a line to import anything else."""
    for name in _globals_in(symtable(f"from __future__ import annotations\n{code}", "", "exec")):
        if name in seen or name not in scope:
            continue
        seen.add(name)
        value, module = scope[name], inspect.getmodule(scope[name])
        if inspect.ismodule(value):
            yield f"import {value.__name__}" + ("" if value.__name__ == name else f" as {name}")
        elif not (module and callable(value)):
            yield f"{name} = {value!r}\n"
        elif module.__name__.startswith("ulpscope"):
            source = inspect.getsource(value)
            yield from _definitions_behind(source, vars(module), seen)
            yield source
        else:
            yield f"from {module.__name__} import {name}"


def _globals_in(table: SymbolTable) -> Iterator[str]:
    for symbol in table.get_symbols():
        if symbol.is_global() and symbol.is_referenced() and not symbol.is_local():
            yield symbol.get_name()
    for inner in table.get_children():
        yield from _globals_in(inner)
