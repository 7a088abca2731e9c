"""`ulpscope diff A B`."""

import argparse

from ulpscope.analysis.verdicts import severity
from ulpscope.cli.common import add_verdict_arguments
from ulpscope.errors import InputError
from ulpscope.storage import to_json


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("a", metavar="A", help="a file from ulpscope.trace(model, x).save(path)")
    parser.add_argument("b", metavar="B", help="the other")
    parser.add_argument(
        "--name",
        action="append",
        default=[],
        metavar="IN_A=IN_B",
        help="match this module of A, and those in it, with that one of B; may be repeated",
    )
    add_verdict_arguments(parser)


def run(arguments: argparse.Namespace) -> int:
    from ulpscope.analysis.diff import diff

    if not all("=" in pair for pair in arguments.name):
        raise InputError("--name takes two names of modules, as in --name encoder=body")
    report = diff(arguments.a, arguments.b, names=dict(x.split("=", 1) for x in arguments.name))
    print(to_json(report.to_dict()).rstrip() if arguments.json else report)
    failed = arguments.fail_on and severity(report.verdict) >= severity(arguments.fail_on)
    return 1 if failed else 0
