"""An experiment as a job for the worker, within the operator's size limit."""

import dataclasses
from collections.abc import Hashable
from typing import Any, TypeVar

from ulpscope.devices.base import Device
from ulpscope.errors import InputError
from ulpscope.lab.parameters import ParameterError, parameters_of, values_of
from ulpscope.lab.scenario import Scenario
from ulpscope.service.worker import Work
from ulpscope.text import listed, number

P = TypeVar("P")


def check_size(scenario: Scenario[P], params: P, max_work: float) -> None:
    if scenario.work is None or (work := scenario.work(params)) <= max_work:
        return
    names = [f"{{{name}}}" for name in _costly_parameters(scenario, params)]
    raise ParameterError(
        f"this run needs {number(work)} multiply-adds, over the limit of {number(max_work)} "
        f"(ULPSCOPE_MAX_WORK){': change ' + listed(names) if names else ''}"
    )


def _costly_parameters(scenario: Scenario[Any], params: Any) -> list[str]:
    """Those raised above their defaults' cost, or else all whose least value saves work."""
    work = scenario.work
    assert work is not None
    declared = parameters_of(scenario.params_type)

    def saves_work(name: str, value: object) -> bool:
        try:
            return work(dataclasses.replace(params, **{name: value})) < work(params)
        except (InputError, ZeroDivisionError):
            return False

    raised = [name for name, each in declared.items() if saves_work(name, each.default)]
    return raised or [
        name for name, each in declared.items() if each.is_number and saves_work(name, each.low)
    ]


def experiment_job(
    scenario: Scenario[P], params: P, device: Device, detail: str | None = None
) -> tuple[Hashable, Work]:
    """The key and the work of the main experiment, or of one of the details."""
    experiment = scenario.experiment if detail is None else scenario.details[detail]
    # By their text, since 0.0 and -0.0 are equal and yet may give different results.
    key = (scenario.name, detail, repr(values_of(params)), device)
    return key, lambda: experiment(params, device)
