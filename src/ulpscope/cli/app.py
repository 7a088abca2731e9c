"""`ulpscope app`."""

import argparse
import os

from ulpscope.cli.common import add_device_arguments
from ulpscope.location import APP_FOLDER
from ulpscope.settings import read_settings


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_device_arguments(parser)


def run(arguments: argparse.Namespace) -> int:
    if arguments.device:
        os.environ["ULPSCOPE_DEVICE"] = arguments.device
    if arguments.recording:
        os.environ["ULPSCOPE_RECORDING"] = arguments.recording
    read_settings()

    from ulpscope.ui.server import serve

    serve(APP_FOLDER / "app.py", arguments.streamlit_options)
    return 0
