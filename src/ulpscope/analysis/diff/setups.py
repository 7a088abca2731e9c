"""What differs between two runs before any arithmetic."""

from collections.abc import Iterator, Mapping

from ulpscope.analysis.align.traces import Keys, Pairing
from ulpscope.analysis.diff.result import Difference
from ulpscope.analysis.limits import STEP
from ulpscope.analysis.runs.contents import Weight
from ulpscope.text import listed_layers, number

OTHER_VALUES = "with other values"
_WIDTHS = ("float64", "float32", "float16", "bfloat16")


def differences(pairing: Pairing) -> Iterator[Difference]:
    a, b = pairing.a.contents, pairing.b.contents
    yield from (Difference("inputs", text) for text in _inputs(pairing))
    yield from (Difference("inputs", text) for text in _unequal(a.options, b.options))
    weights: dict[str, list[str]] = {}
    for module in pairing.modules:
        for name, *pair in pairing.weights(module):
            if how := weight_difference(*pair):
                weights.setdefault(how, []).append(f"{module}.{name}".lstrip("."))
    for how, names in weights.items():
        yield Difference("weights", f"Weights {how}: {listed_layers(names)}.")

    facts = {name: (a.modules[name], b.modules[x]) for name, x in pairing.modules.items()}
    for side, label in enumerate("AB"):
        alone = [x for x, pair in facts.items() if pair[side].training > pair[1 - side].training]
        if alone:
            yield Difference("mode", f"In training mode in {label} alone: {listed_layers(alone)}.")
        if alone := [
            x for x, pair in facts.items() if pair[side].is_quantised > pair[1 - side].is_quantised
        ]:
            yield Difference("dtype", f"Quantised in {label} alone: {listed_layers(alone)}.")
    if changed := [x for x in facts if has_other_settings(pairing, x)]:
        yield Difference("settings", f"Layers with other settings: {listed_layers(changed)}.")
    dtypes = [
        sorted({x.dtype for m in each.modules.values() for x in m.weights.values() if x.rounded})
        for each in (a, b)
    ]
    if dtypes[0] != dtypes[1] and all(dtypes):
        in_a, in_b = (" and ".join(each) for each in dtypes)
        yield Difference("dtype", f"The weights are {in_a} in A, and {in_b} in B.")
    yield from (Difference("flags", text) for text in _unequal(a.flags, b.flags))
    if a.device != b.device:
        yield Difference("device", f"A ran on the {a.device}, and B on the {b.device}.")
    shared = (a.environment.keys() & b.environment.keys()) - {"device"}
    versions = ({key: each.environment[key] for key in sorted(shared)} for each in (a, b))
    yield from (Difference("versions", text) for text in _unequal(*versions))


def _unequal(a: Mapping[str, str], b: Mapping[str, str]) -> Iterator[str]:
    for key in dict.fromkeys([*a, *b]):
        if a.get(key) != b.get(key):
            yield f"{key} is {a.get(key, 'not set')} in A, and {b.get(key, 'not set')} in B."


def other_inputs(pairing: Pairing, unlike: list[Keys]) -> str:
    """A sentence, if the inputs differ. `unlike` lists the tensors that are plainly not the same.

    An input that only one run was given counts if it is one of those. The other run then made its
    own, as a model makes positions or a mask if it is given none.
    """
    start = pairing.moments[0]
    if start.a.tensors and start.b.tensors and not start.tensors:
        return "The two runs have no input in common."
    if sentence := next(_unlike_inputs(pairing), None):
        return sentence
    for side, (crossing, matched) in enumerate(
        ((start.a, start.paths), (start.b, start.paths.values()))
    ):
        for path, key in crossing.tensors.items():
            if path not in matched and any(keys[side] == key for keys in unlike):
                return f"Only {'AB'[side]} was given the input {path}, and the other run's differs."
    return ""


def _unlike_inputs(pairing: Pairing) -> Iterator[str]:
    """A sentence for each that differs by more than storing it in a narrower dtype explains."""
    start = pairing.moments[0]
    for path, keys in zip(start.paths, start.tensors, strict=True):
        has_one_dtype = pairing.a.values[keys[0]].dtype == pairing.b.values[keys[1]].dtype
        most = 0 if has_one_dtype else STEP[pairing.stored_in(keys)]
        if (gap := pairing.gaps(keys)) and gap.relative_l2 > most:
            size = f"by {number(gap.relative_l2)} (relative L2)"
            size = f"in {gap.differing:,} of {gap.gap.size:,} places" if gap.is_whole else size
            yield f"Input {path} differs {size}."


def _inputs(pairing: Pairing) -> Iterator[str]:
    if pairing.overlap.description:
        yield pairing.overlap.description
    yield from _unlike_inputs(pairing)
    start = pairing.moments[0]
    sides = ("A", pairing.a, start.a, start.paths), ("B", pairing.b, start.b, start.paths.values())
    for label, trace, crossing, matched in sides:
        for path in [path for path in crossing.tensors if path not in matched][:4]:
            shape = list(trace.contents.wholes[crossing.tensors[path]].shape)
            yield f"{label}'s input {path}, of shape {shape}, has no match in the other run."


def changed_weights(pairing: Pairing, module: str) -> list[str]:
    """Those with other values, and those that one of two modules of the same kind lacks.

    A module with no weights at all may wrap one that has them, as an adapter does.
    """
    a, b = pairing.a.contents.modules[module], pairing.b.contents.modules[pairing.modules[module]]
    return [
        name
        for name, first, second in pairing.weights(module)
        if weight_difference(first, second) == OTHER_VALUES
        or (a.kind == b.kind and a.weights and b.weights and not (first and second))
        if a.is_quantised == b.is_quantised
    ]


def has_other_settings(pairing: Pairing, module: str) -> bool:
    a, b = pairing.a.contents.modules[module], pairing.b.contents.modules[pairing.modules[module]]
    return (a.kind, a.is_quantised) == (b.kind, b.is_quantised) and a.settings != b.settings


def weight_difference(a: Weight | None, b: Weight | None) -> str | None:
    """How they differ, to follow the word "Weights". None if no difference can be seen."""
    if a is None or b is None:
        return f"in {'B' if a is None else 'A'} alone"
    if a.shape != b.shape:
        return "stored in another shape, and so not compared"
    if a.dtype == b.dtype:
        is_same = a.checksum == b.checksum
    elif a.dtype in _WIDTHS and b.dtype in _WIDTHS and {a.dtype, b.dtype} != set(_WIDTHS[2:]):
        narrower = max(a.dtype, b.dtype, key=_WIDTHS.index)
        is_same = a.rounded.get(narrower) == b.rounded.get(narrower)
    else:
        return None  # neither is a rounded copy of the other
    return None if is_same else OTHER_VALUES
