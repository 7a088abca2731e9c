"""The `ulpscope` command. Each subcommand imports torch only when it runs."""

import argparse
import os
import sys
from collections.abc import Sequence
from typing import NoReturn

from ulpscope import __version__
from ulpscope.cli import app, compare, diff, execute, export, record, run
from ulpscope.cli.console import survive_any_encoding
from ulpscope.errors import InputError

_COMMANDS = {
    "app": (app, "start the app (the default); other options go to Streamlit"),
    "run": (run, "run one scenario and print its finding"),
    "exec": (execute, "run a CUDA script, with or without a GPU, and say what may differ"),
    "compare": (compare, "judge two saved outputs: rounding or a bug?"),
    "diff": (diff, "compare two saved traces, layer by layer"),
    "export": (export, "write a talk as one HTML file, which needs no network or Python"),
    "record": (record, "record this machine's GPU, to emulate it elsewhere"),
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(message)


def _parse(words: list[str]) -> argparse.Namespace:
    parser = _Parser(
        prog="ulpscope",
        description="See why PyTorch gives different numbers on CPU and GPU.",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"ulpscope {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, (module, summary) in _COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        module.add_arguments(command)
        command.set_defaults(handler=module.run)

    if not words or (words[0].startswith("-") and words[0] not in ("-h", "--help", "--version")):
        words = ["app", *words]
    if words[0] != "app":
        return parser.parse_args(words)
    arguments, others = parser.parse_known_args(words)
    arguments.streamlit_options = others
    return arguments


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    if words[:1] != ["exec"]:  # there, the console is the user's program's
        survive_any_encoding()
    try:
        arguments = _parse(words)
        status: int = arguments.handler(arguments)
        sys.stdout.flush()
    except InputError as error:
        print(f"ulpscope: {' '.join(str(error).splitlines())}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        # The reader has gone, as `head` does. Keep Python's last flush quiet too.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    return status
