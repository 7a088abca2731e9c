"""The chosen device's real order of addition, beside the CPU's."""

import pandas as pd

from ulpscope.arithmetic.trees import Tree
from ulpscope.lab import Device, Progress, Result, Steps, cpu_device, standalone_script
from ulpscope.lab.pausing import in_steps
from ulpscope.scenarios.reduction_order.parameters import LENGTHS, Params
from ulpscope.scenarios.reduction_order.revealing import SIDE, Revealed, reveal_matmul, reveal_sum
from ulpscope.scenarios.reduction_order.tree_table import tree_table
from ulpscope.traces.provenance import Labelled, Source

HOW_IT_IS_FOUND = (
    "Libraries don't publish their order, but rounding gives it away. Sum a row of ones with a "
    "huge number at one place and its negative at another. Ones are lost until those two meet and "
    "cancel, so the count that is missing shows where they met. (This is FPRev, by Xie et al.)"
)

Sides = dict[str, Labelled[Revealed]]


def run(params: Params, device: Device) -> Steps[Result]:
    length = int(params.length)
    devices = {"CPU": cpu_device()} | ({"GPU": device} if device.is_gpu else {})
    sides: Sides = {}
    for index, (name, each) in enumerate(devices.items()):
        progress = Progress(index / len(devices), f"Probing the {name}")
        yield progress
        if params.operation == "matmul":
            sides[name] = yield from _matmul_in_steps(params, each, progress)
        else:
            sides[name] = reveal_sum(each, length)
    trees = {name: side.value.tree for name, side in sides.items() if side.value.tree}
    chosen = sides[device.word]
    tree = chosen.value.tree
    summaries = [
        (name, side.provenance.source.value, _is_proved(side), _verdict(side))
        for name, side in sides.items()
    ]
    drawn = [tree_table(each).assign(side=name) for name, each in trees.items()]
    tables = {
        "sides": pd.DataFrame(summaries, columns=["side", "source", "proved", "verdict"]),
        "nodes": pd.concat(drawn) if drawn else pd.DataFrame({"side": []}),
    }
    paragraphs = [_account(name, side) for name, side in sides.items()]
    if params.operation == "matmul":
        paragraphs.append(
            "In a matmul, each number being added is a product. A *fused multiply-add* adds one "
            "product and rounds once. A *tensor core*, the GPU's matrix unit, adds several in one "
            "step, drawn as a dot with many branches. It needs TF32's shortened inputs, so fewer "
            "additions need not mean more accuracy."
        )
    return Result(
        _finding(params, sides, trees),
        chosen.provenance,
        metrics={
            "same_order": _same(trees) if len(trees) == 2 else None,
            "proved": _is_proved(chosen),
            "cpu_proved": sides["CPU"].value.proved,
            "depth": tree.depth if tree else None,
            "widest_addition": tree.widest if tree else None,
            "first_term_additions": _first_term_additions(tree) if tree else None,
        },
        tables=tables,
        explanation=(
            *paragraphs,
            "Another shape, device or library version may add in another order.",
        ),
    )


def _matmul_in_steps(
    params: Params, device: Device, progress: Progress
) -> Steps[Labelled[Revealed]]:
    length, tf32 = int(params.length), params.matmul_tf32
    return in_steps(lambda pause: reveal_matmul(device, length, tf32, lambda: pause(progress)))


def _finding(params: Params, sides: Sides, trees: dict[str, Tree]) -> str:
    what = "torch.sum" if params.operation == "sum" else "A matmul"
    if missing := [name for name in sides if name not in trees]:
        return (
            f"{what} on the {' and the '.join(missing)} follows no fixed tree that probes can find."
        )
    if unproved := [name for name, side in sides.items() if not side.value.proved]:
        proof = f"Replay could not prove the tree on the {' or the '.join(unproved)}."
    elif any(side.provenance.source is Source.ESTIMATED for side in sides.values()):
        proof = "The GPU's tree is the emulator's assumption, not checked on that GPU."
    else:
        proof = "Adding random numbers as drawn proves it, bit for bit."
    opening = f"{what} adds {params.length} numbers"
    if len(trees) == 1:
        return f"{opening} in this order on this CPU, in {trees['CPU'].depth} levels. {proof}"
    if _same(trees):
        return f"{opening} in the same order on this CPU and the GPU. {proof}"
    return (
        f"{opening} in different orders: in {trees['CPU'].depth} levels on the CPU, and in "
        f"{trees['GPU'].depth} on the GPU. So their last digits can differ. {proof}"
    )


def _same(trees: dict[str, Tree]) -> bool:
    return trees["CPU"].encode() == trees["GPU"].encode()


def _is_proved(side: Labelled[Revealed]) -> bool:
    """Replay against an assumed plan proves nothing about the GPU."""
    return side.value.proved and side.provenance.source is not Source.ESTIMATED


def _verdict(side: Labelled[Revealed]) -> str:
    found = side.value
    if found.tree is None:
        return "no fixed tree found"
    if not found.proved:
        return f"not proved: {found.matched} of {found.trials} replays match"
    if side.provenance.source is Source.ESTIMATED:
        return "assumed, not checked on this GPU"
    return f"proved: {found.matched} of {found.trials} replays match"


def _account(name: str, side: Labelled[Revealed]) -> str:
    found, source = side.value, side.provenance.source
    if found.tree is None:
        return f"**{name}** ({source}): the probes' answers fit no single tree."
    against = {
        Source.MEASURED: "this device's results",
        Source.RECORDED: "the real GPU's results, at the time of the recording",
        Source.EMULATED: "the emulator's results, whose order was checked on the real GPU",
        Source.ESTIMATED: "the emulator's results, whose order is only assumed",
    }[source]
    return (
        f"**{name}** ({source}): a tree of {found.unit}. In {found.matched} of {found.trials} "
        f"replays on random numbers, it matched every bit of {against}."
    )


def _first_term_additions(tree: Tree) -> int:
    holding_it = tree.evaluate((term == 0 for term in range(tree.terms)), any)
    return sum(holding_it[tree.terms :])


def record(device: Device) -> Steps[None]:
    """Cover every length that the page offers."""
    for index, length in enumerate(map(int, LENGTHS)):
        yield Progress(index / len(LENGTHS), f"Trees of {length} terms")
        reveal_sum(device, length)
        for tf32 in (False, True):
            reveal_matmul(device, length, tf32)


def script(params: Params) -> str:
    body = f"""
        torch.backends.cuda.matmul.allow_tf32 = params.matmul_tf32
        length = int(params.length)
        ones = torch.ones({SIDE}, length, device=device)

        # Ones are lost until the huge number meets its negative (FPRev, by Xie et al.).
        branches = {{}}
        for other in range(1, length):
            x = ones.clone()
            x[0, 0], x[0, other] = 2.0**100, -(2.0**100)
            total = x[0].sum() if params.operation == "sum" else functional.linear(x, ones)[0, 0]
            branches.setdefault(length - int(total), []).append(other)

        for size in sorted(branches):
            print("term 0 next meets terms", *branches[size])
        report(first_term_additions=len(branches))
    """
    return standalone_script("The path of term 0 through a real sum.", params, body, {})
