"""`ulpscope export`."""

import argparse
import sys
from importlib.util import find_spec
from pathlib import Path

from ulpscope.cli.app import add_settings, take_settings
from ulpscope.errors import InputError
from ulpscope.service.settings import read_settings
from ulpscope.steps import Progress, finish
from ulpscope.storage import write_whole


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_settings(parser)
    parser.add_argument("output", type=Path, metavar="FILE.html", help="the file to write")


def run(arguments: argparse.Namespace) -> int:
    output: Path = arguments.output
    if output.suffix.lower() not in (".html", ".htm") or not output.parent.is_dir():
        raise InputError(f"{output} must be an .html file, in a folder that exists")
    if not (find_spec("vl_convert") and find_spec("markdown_it")):
        raise InputError("exporting needs: pip install vl-convert-python markdown-it-py")
    take_settings(arguments)

    from ulpscope.service.host import shared_host
    from ulpscope.talks.export import export
    from ulpscope.talks.slides import read_talk

    host = shared_host()
    talk = read_talk(read_settings().talk)
    for notice in filter(None, (host.unused_card, talk.caution)):
        print(f"ulpscope: {notice}", file=sys.stderr)
    write_whole(output, finish(export(talk, host.open()), _report), "talk")
    return 0


def _report(progress: Progress) -> None:
    print(f"{progress.fraction:4.0%} {progress.label}", file=sys.stderr, flush=True)
