"""`ulpscope run`."""

import argparse
import sys
import textwrap
from typing import TYPE_CHECKING, Any

from ulpscope.cli.common import (
    add_device_arguments,
    add_models_argument,
    load_models,
    run_with_progress,
    started_host,
)
from ulpscope.errors import InputError
from ulpscope.registry import NAMES, load_scenario

if TYPE_CHECKING:
    from ulpscope.lab.scenario import Result


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("scenario", metavar="SCENARIO", help=", ".join(NAMES))
    parser.add_argument("--preset", help="start from this preset, and not from the defaults")
    parser.add_argument(
        "--set", action="append", default=[], metavar="KEY=VALUE", help="set one parameter"
    )
    add_device_arguments(parser)
    add_models_argument(parser)
    parser.add_argument("--json", action="store_true", help="print JSON")


def run(arguments: argparse.Namespace) -> int:
    values = dict(map(_split, arguments.set))
    load_models(arguments)
    scenario = load_scenario(arguments.scenario, values)
    params = scenario.params(arguments.preset, **values)

    from ulpscope.lab.exports import summary
    from ulpscope.lab.running import check_size
    from ulpscope.storage import to_json

    with started_host(device=arguments.device, recording=arguments.recording) as host:
        check_size(scenario, params, host.settings.max_work)
        device = host.open()
        if host.unused_card:
            print(f"ulpscope: {host.unused_card}", file=sys.stderr)
        experiment = scenario.for_command or scenario.experiment
        result = run_with_progress(host, lambda: experiment(params, device))
        environment = host.worker.run(None, device.environment)
    document = summary(scenario.name, params, result, environment)
    if arguments.json:
        print(to_json(document), end="")
    else:
        print(_report(scenario.question, document["params"], result))
    return 0


def _split(assignment: str) -> tuple[str, str]:
    name, equals, value = assignment.partition("=")
    if not equals:
        raise InputError(f"--set takes KEY=VALUE, not {assignment[:40]!r}")
    return name.strip(), value


def _report(question: str, values: dict[str, Any], result: "Result") -> str:
    paragraphs = (
        question,
        result.finding,
        *result.notes,
        f"Source: {result.provenance.source}. {result.provenance.meaning}",
        "Parameters: " + " ".join(f"{name}={value}" for name, value in values.items()),
    )
    width = max(map(len, result.metrics), default=0)
    metrics = "\n".join(
        f"{name:<{width}}  {f'{value:.6g}' if isinstance(value, float) else value}"
        for name, value in result.metrics.items()
    )
    wrapped = (textwrap.fill(each, 96, break_on_hyphens=False) for each in paragraphs)
    return "\n\n".join((*wrapped, metrics)).rstrip()
