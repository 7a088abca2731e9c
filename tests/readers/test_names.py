"""A value has the same names in every kind of file, and nothing in a file goes unreported."""

import io
import json
import pprint
import zipfile
from collections import OrderedDict, defaultdict, namedtuple
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ulpscope import InputError
from ulpscope.nested import is_list_of_numbers, leaves
from ulpscope.readers import open_bytes

X, Y = torch.tensor([0.5, 1.5]), torch.tensor([[2.5], [3.5]])
XS, YS = [0.5, 1.5], [[2.5], [3.5]]


def pt(value):
    file = io.BytesIO()
    torch.save(value, file)
    return file.getvalue()


def opened(data):
    return open_bytes(data if isinstance(data, bytes) else data.encode(), "file")


def values_in(data):
    return {key: side.values.tolist() for key, side in opened(data).read_all().items()}


@pytest.mark.parametrize("write", [pt, json.dumps, repr, pprint.pformat])
def test_plain_numbers_are_entries_and_text_is_reported(write):
    value = {
        "loss": float("nan"),
        "step": 3,
        "done": True,
        "history": [[0.5, 1], [2, 3]],
        "ragged": [[1, 2], [3]],
        "best": ["cat", 0.5],
        "boxes": [],
        "name": "tensor([1.]), {it's} ...",
        "labels": ["a", "b"],
        "cache": None,
    }
    found = values_in(write(value))

    assert np.isnan(found.pop("loss"))
    assert found == {
        "step": 3,
        "done": 1,
        "history": [[0.5, 1], [2, 3]],
        "ragged.0": [1, 2],
        "ragged.1": [3],
        "best.1": 0.5,
        "boxes": [],
    }
    assert set(opened(write(value)).skipped) == {"best.0", "name", "labels"}


PLAIN = st.recursive(
    st.integers(-9, 9) | st.sampled_from([0.5, -2.25]),
    lambda inner: (
        st.lists(inner, min_size=1, max_size=3)
        | st.lists(inner, min_size=1, max_size=3).map(tuple)
        | st.dictionaries(st.text("ab.'\" (:]é", min_size=1, max_size=3), inner, min_size=1)
    ),
    max_leaves=8,
)


@pytest.mark.parametrize("write", [pt, json.dumps, repr])
@given(PLAIN)
def test_names_are_those_of_the_value_in_python(write, inner):
    value = {"out": inner}
    in_python = leaves(value, is_leaf=is_list_of_numbers)

    assert values_in(write(value)) == {name: np.array(x).tolist() for name, x in in_python}


@pytest.mark.parametrize("write", [pt, repr])
def test_a_list_of_scalar_tensors_is_one_tensor(write):
    losses = [torch.tensor(x, dtype=torch.bfloat16, requires_grad=True) for x in XS]
    side = opened(write({"losses": losses})).read("losses")

    assert (side.values.tolist(), side.dtype) == (XS, "bfloat16")
    assert values_in(write([torch.tensor(0.5), 1.5])) == {"": XS}


def test_each_printed_scalar_keeps_the_error_of_its_own_notation():
    side = opened(repr([torch.tensor(0.123456), torch.tensor(1.23456e-5)])).read()

    np.testing.assert_allclose(side.print_error, [5e-5, 5e-10], rtol=0.01)


@pytest.mark.parametrize("write", [pt, repr])
def test_empty_tensors_keep_their_shapes(write):
    sides = opened(write({"boxes": torch.zeros(0, 4), "x": X, "z": 1j})).read_all()

    assert {key: x.shape for key, x in sides.items()} == {"boxes": (0, 4), "x": (2,), "z": ()}


def test_what_an_archive_holds_besides_numbers_is_reported():
    file = io.BytesIO()
    np.savez(file, x=XS, labels=np.array(["a"]), none=np.zeros((0, 2)))
    with zipfile.ZipFile(file, "a") as archive:
        archive.writestr("notes.txt", "run 3")
    contents = opened(file.getvalue())

    assert values_in(file.getvalue()) == {"x": XS, "none": []}
    assert contents.skipped == ("labels", "notes.txt")
    with pytest.raises(InputError, match="'labels' holds no numbers"):
        contents.read("labels")


def test_long_lists_do_not_count_against_the_limit_on_entries():
    contents = opened(pt({"words": ["a"] * 20_000, "losses": [0.5] * 20_000, "dtype": X.dtype}))

    assert (contents.read().shape, contents.skipped) == ((20_000,), ("words", "dtype"))


@dataclass
class Output:
    loss: float
    logits: torch.Tensor
    past: object = None


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ({"hidden": X, "logits": Y}, {"hidden": XS, "logits": YS}),
        ({"a": {0: (X, Y.numpy()), (1, "b"): X}}, {"a.0.0": XS, "a.0.1": YS, "a.(1, 'b')": XS}),
        ((X, (None, Y)), {"0": XS, "1.1": YS}),
        ((0.5, "text", X), {"0": 0.5, "2": XS}),
        ([("w", X), ("b", Y)], {"0.1": XS, "1.1": YS}),
        ([{"x": X}, {"x": Y}], {"0.x": XS, "1.x": YS}),
        ((X,), {"0": XS}),
        (OrderedDict([("b", Y), ("a", OrderedDict(c=X))]), {"b": YS, "a.c": XS}),
        (defaultdict(list, a=[X, Y]), {"a.0": XS, "a.1": YS}),
        ({"w": torch.nn.Parameter(X), "g": torch.nn.Parameter(X) * 1}, {"w": XS, "g": XS}),
        (Output(2.0, Y, ((X, X),)), {"loss": 2, "logits": YS, "past.0.0": XS, "past.0.1": XS}),
        (namedtuple("Pair", "x y")(1, 2), {"x": 1, "y": 2}),
        (X.topk(1), {"values": [1.5], "indices": [1]}),
        ({"top": X.max(0)}, {"top.values": 1.5, "top.indices": 1}),
        ({"n": np.float32(0.5), "ok": np.True_, "of": X.shape}, {"n": 0.5, "ok": 1, "of": [2]}),
        ({"x": X, "on": torch.device("cpu", 0), "names": np.array(["a"])}, {"x": XS}),
    ],
    ids=range(16),
)
def test_a_printout_is_read_by_its_keys(value, expected):
    assert expected.keys() <= dict(leaves(value, is_leaf=is_list_of_numbers)).keys()
    for text in (repr(value), pprint.pformat(value, width=30), f">>> f(x=[1])\nout = {value!r}"):
        assert values_in(text) == expected


def test_a_printed_hugging_face_output():
    outputs = pytest.importorskip("transformers.modeling_outputs")
    output = outputs.CausalLMOutput(loss=torch.tensor(2.0), logits=Y, hidden_states=(X, X))
    expected = {"loss": 2, "logits": YS, "hidden_states.0": XS, "hidden_states.1": XS}

    assert values_in(repr(output)) == expected
    assert list(dict(leaves(output))) == list(expected)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (f"hidden: {X}\nlogits:\n{Y}", {"hidden": XS, "logits": YS}),
        (f"layer 1 {X}\nlayer 2 {Y}", {"layer 1": XS, "layer 2": YS}),
        (f"loss=inf, out={XS}", {"loss": np.inf, "out": XS}),
        ("loss: tensor(0.5)\nloss: tensor(1.5)", {"": XS}),
        (f"{X}\n{Y}", {"0": XS, "1": YS}),
        (f"2.5 {X}", {"0": 2.5, "1": XS}),
        (f"{X.shape} {X}", {"": XS}),
        (f"[2024-05-01 12:30:01] out: {X}", {"": XS}),
        (f"{torch.nn.Linear(2, 2)}\n{X}", {"": XS}),
        ("Array([0.5, 1.5], dtype=float32)", {"": XS}),
        ("tf.Tensor([0.5 1.5], shape=(2,), dtype=float32)", {"": XS}),
        ("{'a': Array([0.5, 1.5], dtype=float32), 'b': 1}", {"a": XS, "b": 1}),
    ],
)
def test_several_printouts_are_named_by_their_labels(text, expected):
    assert values_in(text) == expected


def test_a_number_in_prose_is_noted():
    assert opened(f"The loss was nan\n{X}").read().notes == ("skipped the text 'The loss was nan'",)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (f"{{'a': {X}, 'b': {X}", "cut short"),
        (f"'a': {X}, 'b': {X}}}", "cut short"),
        (f"{{'a': {X}, {X}}}", "expected a colon"),
        (f"{{'a': {X} 'b': {X}}}", "expected a comma"),
        (f"{{'a': {X}, ...}}", "shortened"),
        (f"{{'a': {X}, 'a': {Y}}}", "'a' appears twice"),
        ('{"a": 1, "a": 2}', "'a' appears twice"),
        (repr({X: Y}), "key is not a name"),
        (repr({object(): Y}), "key is not a name"),
        (pt({X: Y}), "Tensor as a key"),
        (f"Pair({X}, {Y})", "'Pair' prints its tensors without their names"),
        ("{'loss': 0.5x}", "'0.5x' is not a number"),
        ("{'a': " * 2000, "nested deeper"),
    ],
    ids=range(13),
)
def test_keys_that_are_not_sure_are_refused(data, message):
    with pytest.raises(InputError, match=message):
        opened(data)


PIECES = [*"{}[](),: \n=1'\"<>", "'a'", "tensor(", "tensor(1.)", "Out(", "x=", "OrderedDict(", "1j"]


@given(st.lists(st.sampled_from(PIECES), max_size=20).map("".join))
def test_any_brackets_give_a_result_or_a_message(text):
    for whole in (text, f"{{'a': {text}}}"):
        try:
            contents = opened(whole)
            assert contents.read_all().keys() == contents.entries.keys()
        except InputError:
            continue
