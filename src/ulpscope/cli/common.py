"""What several subcommands share."""

import argparse
import dataclasses
import os
import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import TYPE_CHECKING, Any

from ulpscope.analysis.verdicts import VERDICTS
from ulpscope.registry import load_scenario
from ulpscope.service.settings import read_settings

if TYPE_CHECKING:
    from ulpscope.service.host import Host
    from ulpscope.service.worker import Work


def add_device_arguments(parser: argparse.ArgumentParser, real: str = "cpu, cuda[:N], mps") -> None:
    parser.add_argument(
        "--device",
        help=f"auto (the default), {real}, or an emulated GPU: v100, t4, a100, l40s, h100, b200",
    )
    parser.add_argument(
        "--recording",
        metavar="FILE",
        help="a file from `ulpscope record`; auto then emulates its GPU",
    )


def add_models_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--models", metavar="FILE", help="a Python file of functions marked @ulpscope.scenario"
    )


def load_models(arguments: argparse.Namespace) -> None:
    """Run the file of models now, if there is one, so that an error in it stops the command."""
    if arguments.models:
        os.environ["ULPSCOPE_MODELS"] = arguments.models
    if read_settings().models:
        load_scenario("your-model")


@contextmanager
def started_host(**overrides: Any) -> Iterator["Host"]:
    """A host with the environment's settings, but for the overrides that are not None."""
    given = {name: value for name, value in overrides.items() if value is not None}
    settings = dataclasses.replace(read_settings(), **given)

    from ulpscope.service.host import Host

    host = Host(settings)
    with closing(host.worker):
        yield host


def run_with_progress(host: "Host", work: "Work") -> Any:
    """Progress goes to stderr: redrawn in place on a terminal, and a line every 5 s in a log."""
    in_place = sys.stderr.isatty()
    with host.worker.watch(None, work) as job:
        try:
            while not job.wait(0.2 if in_place else 5):
                if job.progress:
                    line = f"{job.progress.fraction:4.0%} {job.progress.label}"
                    sys.stderr.write(f"\r\x1b[K{line[:78]}" if in_place else f"{line}\n")
        finally:
            if in_place:
                sys.stderr.write("\r\x1b[K")
        return job.outcome()


def add_verdict_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON")
    parser.add_argument(
        "--fail-on",
        choices=VERDICTS[1:],
        metavar="VERDICT",
        help=f"exit 1 on this verdict or a later one of: {', '.join(VERDICTS[1:])}",
    )
