"""`ulpscope app`."""

import argparse
import os
import re

from ulpscope.cli.common import add_device_arguments, add_models_argument, load_models
from ulpscope.errors import InputError
from ulpscope.location import APP_FOLDER
from ulpscope.service.settings import Settings, read_settings
from ulpscope.ui import startup


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_settings(parser)
    parser.add_argument(
        "--health-port",
        type=int,
        metavar="PORT",
        help="answer on this loopback port with 200 while the device works, and 503 if not",
    )


def add_settings(parser: argparse.ArgumentParser) -> None:
    add_device_arguments(parser)
    add_models_argument(parser)
    parser.add_argument("--talk", metavar="FILE", help="a TOML file, in place of the built-in tour")


def take_settings(arguments: argparse.Namespace) -> None:
    """Pass the options on to the pages, which read the environment, and refuse any mistake."""
    for name in ("device", "recording", "talk"):
        if given := getattr(arguments, name):
            os.environ[f"ULPSCOPE_{name.upper()}"] = given
    _check(read_settings())
    startup.let_threads_sleep()
    load_models(arguments)
    if talk := read_settings().talk:
        from ulpscope.talks.slides import read_talk

        read_talk(talk)


def run(arguments: argparse.Namespace) -> int:
    take_settings(arguments)

    from ulpscope.service.health import serve_health
    from ulpscope.ui.server import serve

    if arguments.health_port is not None:
        serve_health(arguments.health_port, _health)
    serve(APP_FOLDER / "app.py", arguments.streamlit_options)
    return 0


def _health() -> str:
    startup.wait()

    from ulpscope.service.host import shared_host

    return shared_host().health()


def _check(settings: Settings) -> None:
    """Refuse a typing mistake now. A GPU that is missing only gets a notice in the app."""
    from ulpscope.arithmetic.architectures import GPUS

    names = ["auto", "cpu", "cuda", "mps", *GPUS]
    if settings.recording:
        names.append("recording")
    if re.sub(r"^cuda:\d+$", "cuda", settings.device.lower()) not in names:
        raise InputError(f"device must be one of {', '.join(names)}, not {settings.device[:40]!r}")
    if settings.recording:
        from ulpscope.recordings.recording import load_recording

        load_recording(settings.recording)
