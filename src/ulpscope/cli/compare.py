"""`ulpscope compare A B`."""

import argparse

from ulpscope.analysis.verdicts import PRECISIONS, severity
from ulpscope.cli.common import add_verdict_arguments
from ulpscope.storage import to_json


def add_arguments(parser: argparse.ArgumentParser) -> None:
    formats = ".npy, .npz, .pt, .safetensors, CSV, TSV or a saved printout"
    parser.add_argument("a", metavar="A", help=f"one output: {formats}")
    parser.add_argument("b", metavar="B", help="the other")
    parser.add_argument("--reference", metavar="R", help="a more exact result, such as float64's")
    parser.add_argument("--key", help="compare only this tensor of files that hold several")
    for side in ("a", "b", "reference"):
        parser.add_argument(f"--key-{side}", metavar="KEY", help="the same, for that file alone")
    parser.add_argument(
        "--precision", choices=PRECISIONS, help="the coarsest format that either side computed in"
    )
    parser.add_argument(
        "--scale", type=float, help="the size of the summed terms, for results near zero"
    )
    add_verdict_arguments(parser)


def run(arguments: argparse.Namespace) -> int:
    from ulpscope.analysis.compare import compare
    from ulpscope.readers import open_path

    paths = {name: getattr(arguments, name) for name in ("a", "b", "reference")}
    files = {name: open_path(path) for name, path in paths.items() if path is not None}
    results = [
        file.for_comparing(getattr(arguments, f"key_{name}") or arguments.key)
        for name, file in files.items()
    ]
    comparison = compare(*results, precision=arguments.precision, scale=arguments.scale)
    print(to_json(comparison.to_dict()).rstrip() if arguments.json else comparison)
    if not arguments.fail_on:
        return 0
    gravest = max(severity(each.verdict) for each in (comparison, *comparison.parts.values()))
    return int(gravest >= severity(arguments.fail_on))
