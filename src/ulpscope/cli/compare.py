"""`ulpscope compare A B`."""

import argparse
import json
import sys

from ulpscope.analysis.verdicts import VERDICTS, severity


def add_arguments(parser: argparse.ArgumentParser) -> None:
    formats = ".npy, .npz, .pt, .safetensors, CSV, TSV or a saved printout"
    parser.add_argument("a", metavar="A", help=f"one output: {formats}")
    parser.add_argument("b", metavar="B", help="the other")
    parser.add_argument("--reference", metavar="R", help="a more exact result, such as float64's")
    parser.add_argument("--key", help="the tensor to take from each file that holds several")
    for side in ("a", "b", "reference"):
        parser.add_argument(f"--key-{side}", metavar="KEY", help="the same, for that file alone")
    parser.add_argument("--json", action="store_true", help="print JSON")
    parser.add_argument(
        "--fail-on",
        choices=VERDICTS[1:],
        metavar="VERDICT",
        help=f"exit 1 on this verdict or a later one of: {', '.join(VERDICTS[1:])}",
    )


def run(arguments: argparse.Namespace) -> int:
    from ulpscope.analysis.compare import compare
    from ulpscope.readers import aligned, open_path

    paths = {name: getattr(arguments, name) for name in ("a", "b", "reference")}
    paths = {name: path for name, path in paths.items() if path is not None}
    sides = [
        open_path(path).read(getattr(arguments, f"key_{name}") or arguments.key)
        for name, path in paths.items()
    ]
    comparison = compare(*aligned(sides))
    for path, side in zip(paths.values(), sides, strict=True):
        if side.notes:
            print(f"ulpscope: {path}: {'; '.join(side.notes)}", file=sys.stderr)
    print(json.dumps(comparison.to_dict(), indent=2) if arguments.json else comparison)
    failed = arguments.fail_on and severity(comparison.verdict) >= severity(arguments.fail_on)
    return 1 if failed else 0
