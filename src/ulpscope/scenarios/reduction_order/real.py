"""The chosen device's real order of addition, beside the CPU's."""

import pandas as pd

from ulpscope.arithmetic.trees import Tree
from ulpscope.lab import Device, Progress, Result, Steps, cpu_device, standalone_script
from ulpscope.lab.pausing import in_steps
from ulpscope.scenarios.reduction_order.parameters import LENGTHS, Params
from ulpscope.scenarios.reduction_order.revealing import SIDE, Revealed, reveal_matmul, reveal_sum
from ulpscope.scenarios.reduction_order.tree_table import tree_table
from ulpscope.text import counted
from ulpscope.traces.provenance import Labelled, Source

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
        elif found := reveal_sum(each, length):
            sides[name] = found
    trees = {name: side.value.tree for name, side in sides.items() if side.value.tree}
    chosen = sides.get(list(devices)[-1])
    tree = chosen.value.tree if chosen else None
    summaries = [
        (name, side.provenance.source.value, _is_proved(side), _verdict(side))
        for name, side in sides.items()
    ]
    drawn = [tree_table(each).assign(side=name) for name, each in trees.items()]
    tables = {
        "sides": pd.DataFrame(summaries, columns=["side", "source", "proved", "verdict"]),
        "nodes": pd.concat(drawn) if drawn else pd.DataFrame({"side": []}),
    }
    return Result(
        _finding(params, device, sides, trees),
        (chosen or sides["CPU"]).provenance,
        metrics={
            "same_order": _same(trees) if len(trees) == 2 else None,
            "proved": _is_proved(chosen) if chosen else None,
            "cpu_proved": sides["CPU"].value.proved,
            "depth": tree.depth if tree else None,
            "widest_addition": tree.widest if tree else None,
            "first_term_additions": _first_term_additions(tree) if tree else None,
        },
        tables=tables,
        explanation=(
            "Libraries don't document their order, but it can be found from outside. Fill the "
            "input with ones, and put a huge number at one place and its negative at another. Any "
            "ones that are added to either are lost, until the two meet and cancel. So the count "
            "that is missing from the result is the size of the branch where they meet, and such "
            "probes give the whole tree. The method is FPRev, by Xie et al.",
            *(_account(name, side) for name, side in sides.items()),
            *(
                [
                    f"The matmul is {SIDE}×{length} by {length}×{SIDE}, and the trees are those of "
                    "its first column of outputs. Each term is a product. A *fused multiply-add* "
                    "adds one exact product to the total and rounds once. A *tensor-core step* "
                    "adds several at once, and so is drawn as one node with many branches. In TF32 "
                    "the factors are rounded first, so a shallower tree need not be more accurate."
                ]
                if params.operation == "matmul"
                else []
            ),
            "A tree holds for this shape, device and library version only. Change any of them, "
            "and the order may change, and the last bits with it.",
        ),
    )


def _matmul_in_steps(
    params: Params, device: Device, progress: Progress
) -> Steps[Labelled[Revealed]]:
    length, tf32 = int(params.length), params.matmul_tf32
    return in_steps(lambda pause: reveal_matmul(device, length, tf32, lambda: pause(progress)))


def _finding(params: Params, device: Device, sides: Sides, trees: dict[str, Tree]) -> str:
    what = "torch.sum" if params.operation == "sum" else "A matmul"
    if device.is_gpu and "GPU" not in sides:
        return (
            f"Only the CPU's tree is shown. A GPU's torch.sum can't be emulated, and its order on "
            f"the {device.name} was not recorded."
        )
    if missing := [name for name in sides if name not in trees]:
        return (
            f"{what} on the {' and the '.join(missing)} follows no fixed tree that probes can find."
        )
    if unproved := [name for name, side in sides.items() if not side.value.proved]:
        proof = f"Replay could not prove the tree on the {' or the '.join(unproved)}."
    elif any(side.provenance.source is Source.ESTIMATED for side in sides.values()):
        proof = "The GPU's tree is the emulator's assumption, not checked on that GPU."
    else:
        proof = "Replaying random numbers proves it, bit for bit."
    opening = f"{what} adds {params.length} terms"
    if len(trees) == 1:
        return f"{opening} in a tree {trees['CPU'].depth} additions deep on this CPU. {proof}"
    if _same(trees):
        return f"{opening} in the same order on this CPU and the GPU. {proof}"
    return (
        f"{opening} in different orders: the CPU's tree is {trees['CPU'].depth} additions deep, "
        f"and the GPU's {trees['GPU'].depth}. {proof}"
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
        Source.EMULATED: "the emulator's results, whose plan was checked on the real GPU",
        Source.ESTIMATED: "the emulator's results, whose plan is only assumed",
    }[source]
    return (
        f"**{name}** ({source}): a tree of {found.unit}, where a term goes through at most "
        f"{counted(found.tree.depth, 'addition')}. In {found.matched} of {found.trials} replays on "
        f"random inputs, it matched every bit of {against}."
    )


def _first_term_additions(tree: Tree) -> int:
    holding_it = tree.evaluate((term == 0 for term in range(tree.terms)), any)
    return sum(holding_it[tree.terms :])


def record(device: Device) -> Steps[None]:
    """Cover every length, as no other can be shown without the GPU."""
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
            with as_device():
                if params.operation == "sum":
                    total = x[0].sum()
                else:
                    total = functional.linear(x, ones)[0, 0]
            branches.setdefault(length - int(total), []).append(other)

        for size in sorted(branches):
            print("term 0 next meets terms", *branches[size])
        report(first_term_additions=len(branches))
    """
    return standalone_script(
        "The path of term 0 through a real sum.",
        params,
        body,
        {},
    )
