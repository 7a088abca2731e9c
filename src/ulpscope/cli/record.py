"""`ulpscope record`."""

import argparse
import math
from pathlib import Path

from ulpscope.cli.common import run_with_progress, started_host
from ulpscope.errors import InputError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--output",
        type=Path,
        default=Path("ulpscope-recording.json"),
        metavar="FILE",
        help="where to save it (default: %(default)s)",
    )
    parser.add_argument(
        "--only", action="append", metavar="NAME", help="record just this part; may be repeated"
    )
    parser.add_argument("--device", help="auto (the default) or cuda[:N]")


def run(arguments: argparse.Namespace) -> int:
    path: Path = arguments.output
    if path.is_dir() or not path.parent.is_dir():
        raise InputError(f"--output must be a file in a folder that exists, not {str(path)!r}")

    from ulpscope.scenarios.record import record

    with started_host(device=arguments.device, max_seconds=math.inf) as host:
        device = host.open()
        if device.is_emulated or not device.is_gpu:
            raise InputError("record needs a real GPU, and none is in use here")
        run_with_progress(host, lambda: record(device, path, arguments.only))
    print(f"Recorded the {device.name} in {path}")
    return 0
