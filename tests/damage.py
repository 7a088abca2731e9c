"""Damage for a JSON file, for Hypothesis to choose."""

import json

from hypothesis import strategies as st

_WRONG = st.sampled_from([None, -1, 10**30, 0.5, "x", [], {}, [[]]])


def _places(value, path=()):
    for key in value if isinstance(value, dict) else range(len(value)):
        yield *path, key
        if isinstance(value[key], dict | list):
            yield from _places(value[key], (*path, key))


def with_one_wrong_value(data, draw):
    holder = document = json.loads(data)
    *parents, last = draw(st.sampled_from(list(_places(document))))
    for key in parents:
        holder = holder[key]
    holder[last] = draw(_WRONG)
    return json.dumps(document).encode()
