"""Reading a trace of version 1, which has no hash of the whole file."""

from dataclasses import fields, replace
from typing import Any

from torch import Tensor

from ulpscope.analysis.runs.contents import Contents, Crossing
from ulpscope.analysis.runs.options import without_text
from ulpscope.analysis.runs.quantisation import looks_quantised
from ulpscope.analysis.runs.sampling import checksum, non_finite


def damage_in(
    document: dict[str, Any], contents: Contents, values: dict[str, Tensor]
) -> str | None:
    """What is wrong, as far as the file's parts can be checked against each other."""
    # A field whose name is damaged would otherwise be given its default.
    names = {each.name for each in fields(Crossing)}
    weights = [x for facts in document["modules"].values() for x in facts["weights"].values()]
    if any(x.keys() != names for x in document["crossings"]) or any(
        "gradient" not in x for x in weights
    ):
        return "a field is missing from its index"
    # A backward pass may store gradients that it then does not need.
    if contents.loss is None and contents.keys_in_use() != values.keys():
        return "it has a tensor that no module uses"
    for key in contents.keys_in_use():
        whole, kept = contents.wholes[key], values[key]
        listed = whole.checksum, whole.has_nan, whole.has_infinity
        if not whole.is_sampled and listed != (checksum(kept), *non_finite(kept)):
            return "a tensor does not match its checksum"
    return None


def upgraded(contents: Contents) -> Contents:
    modules = {
        name: replace(facts, is_quantised=looks_quantised(facts.settings, facts.weights))
        for name, facts in contents.modules.items()
    }
    options = {name: without_text(printed) for name, printed in contents.options.items()}
    return replace(contents, modules=modules, options=options)
