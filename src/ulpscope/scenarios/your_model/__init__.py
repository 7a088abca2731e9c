"""Any function that returns a model and its input is a scenario."""

from collections.abc import Mapping
from dataclasses import make_dataclass, replace
from functools import cache, partial
from itertools import product
from pathlib import Path
from typing import Any

from ulpscope.fixes import TF32_OFF
from ulpscope.lab import Device, Fix, Result, Scenario, Steps
from ulpscope.lab.parameters import Parameter, Value, declare
from ulpscope.scenarios.your_model.advice import compare_arithmetics
from ulpscope.scenarios.your_model.batch import first_sample
from ulpscope.scenarios.your_model.catalog import EXAMPLES, Entry, read_models
from ulpscope.scenarios.your_model.experiment import experiment
from ulpscope.scenarios.your_model.layer import one_layer
from ulpscope.scenarios.your_model.passes import ARITHMETICS
from ulpscope.service.settings import read_settings

_LONGEST_NAME = 1000  # of a layer
_FIX = Fix(
    {"arithmetic": "float32"},
    TF32_OFF,
    "Large layers can run several times slower. The next table shows whether that is worth it.",
    summary="stop using TF32",
)


def offered_models() -> dict[str, Entry]:
    """Those in the operator's file, or else the built-in ones. The file runs on the first call."""
    given = read_settings().models
    return read_models(Path(given).expanduser().resolve() if given else EXAMPLES)


def scenario_for(values: Mapping[str, Value]) -> Scenario[Any]:
    """The scenario of the model that `values` names, or else of the first."""
    models = offered_models()
    name = str(values.get("model", "")).strip()
    name = name if name in models else next(iter(models))
    return _scenario(name, models[name], tuple(models))


SCENARIO = scenario_for


@cache
def _scenario(name: str, entry: Entry, names: tuple[str, ...]) -> Scenario[Any]:
    labels = {key: each.label for key, each in ARITHMETICS.items()}
    declared = {
        "model": Parameter(name, "Model", "", options={x: x for x in names}, picks_scenario=True),
        **entry.controls,
        "arithmetic": Parameter(
            "defaults",
            "The GPU's arithmetic",
            "By default, PyTorch allows TF32 in convs and not in matmuls. Autocast runs both in a "
            "16-bit format.",
            options=labels,
        ),
        "layer": Parameter("", "Layer", "", high=_LONGEST_NAME),
    }
    fields = [(key, Any, declare(each)) for key, each in declared.items()]
    params_type = make_dataclass("Params", fields, frozen=True)
    details = {"arithmetics": compare_arithmetics, "layer": one_layer, "batch": first_sample}
    return Scenario(
        name="your-model",
        question="What does the GPU do to your model?",
        params_type=params_type,
        experiment=partial(experiment, entry),
        presets=(),
        fix=_FIX,
        details={key: partial(each, entry) for key, each in details.items()},
        for_command=partial(_with_advice, entry),
        record=partial(_record, names),
    )


def _with_advice(entry: Entry, params: Any, device: Device) -> Steps[Result]:
    result = yield from experiment(entry, params, device)
    advice = yield from compare_arithmetics(entry, params, device)
    batch = yield from first_sample(entry, params, device)
    answers = [
        f"{question} {each.finding} ({each.provenance.source.capitalize()}.)"
        for question, each in (("Should I turn TF32 off?", advice), ("The batch:", batch))
    ]
    return replace(
        result,
        metrics={**result.metrics, **advice.metrics, **batch.metrics},
        notes=(*result.notes, *answers, *advice.notes),
    )


def _record(names: tuple[str, ...], device: Device) -> Steps[None]:
    for name in names:
        scenario, entry = scenario_for({"model": name}), offered_models()[name]
        for values in product(*entry.arguments.values(), ARITHMETICS):
            settings = dict(zip([*entry.arguments, "arithmetic"], values, strict=True))
            yield from first_sample(entry, scenario.params(**settings), device)
