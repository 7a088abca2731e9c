"""Text that has more than one reading, or that shows only part of a tensor."""

import io
import json

import numpy as np
import pandas as pd
import pytest
import torch

from ulpscope import InputError, compare
from ulpscope.analysis.sides import as_side
from ulpscope.readers import open_bytes

NAN = np.nan


def read(text, key=None):
    return open_bytes(text.encode(), "text").read(key)


def judged(*sides):
    return compare(*[read(x) if isinstance(x, str) else as_side(x, "x") for x in sides])


@pytest.mark.parametrize("header", [True, False])
@pytest.mark.parametrize("where", [np.s_[0], np.s_[1], np.s_[-1], np.s_[:, 0], np.s_[:, -1]])
@pytest.mark.parametrize("separator", ",\t")
def test_whole_rows_and_columns_of_nan_as_pandas_writes_them(where, header, separator):
    clean = np.arange(12).reshape(4, 3) + 0.5
    spoilt = clean.copy()
    spoilt[where] = NAN
    text = pd.DataFrame(spoilt).to_csv(index=False, header=header, sep=separator)

    np.testing.assert_array_equal(read(text).values, spoilt)
    assert judged(text, clean).verdict == "non-finite"


def test_empty_cells_are_padding_only_if_the_other_side_has_no_place_for_them():
    assert judged("1.5,\n2.5,", ",1.5\n,2.5").verdict == "non-finite"
    assert judged("1.5,\n2.5,\n,", np.array([1.5, 2.5])).verdict == "identical"
    assert judged("1.5,\n2.5,", "1.5\n2.5").verdict == "identical"


@pytest.mark.parametrize("values", [[5, 3, 2, 7], [0.5, 0.25], [0.123456789, 0.987654321]])
def test_the_other_side_tells_whether_a_leading_zero_is_a_header(values):
    text = pd.Series(values).to_csv(index=False)

    assert judged(text, np.array(values)).verdict == "identical"
    assert judged(text, np.array([0, *values])).verdict == "identical"
    assert "may be pandas' header" in read(text).notes[0]


def test_two_columns_of_integers_under_a_zero_are_ambiguous():
    with pytest.raises(InputError, match="line 1 may be pandas' header or a value"):
        judged("0\n5\n3", "0\n5\n3")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("0\n0.5\n0.25", [0, 0.5, 0.25]),
        ("#NUM!\n0.5", [NAN, 0.5]),
        ("-nan(ind)\n0.5", [NAN, 0.5]),
        ("-1.#IND00,-1.#INF\n0.5,1.#INF00", [[NAN, -np.inf], [0.5, np.inf]]),
        (json.dumps([[0.5, NAN], [None, 2]], indent=2), [[0.5, NAN], [NAN, 2]]),
        (json.dumps({"model": "gpt2", "y": [0.5, 2]}, indent=1), [0.5, 2]),
        (json.dumps([{"loss": 0.5}, {"loss": 0.25}]), [0.5, 0.25]),
        ("(0.5, 0.25)", [0.5, 0.25]),
        ("y = ((0.5,), (2,))", [[0.5], [2]]),
        ("[(0.5, 1), (2, 3)]", [[0.5, 1], [2, 3]]),
        (str(pd.Series([5, 3, 2])), [5, 3, 2]),
        (str(pd.Series([0.5, NAN], pd.Index([7, 3], name="step"), name="a b")), [0.5, NAN]),
        (str(pd.Series([0.5, 2], pd.date_range("2020", periods=2, freq="h"))), [0.5, 2]),
    ],
)
def test_other_ways_to_write_numbers(text, expected):
    np.testing.assert_array_equal(read(text).values, expected)


def test_skipped_lines_are_noted():
    notes = read("# seed 0\n0.5\n\n1.5\n\n").notes

    assert notes == ("skipped 1 blank line", "skipped 1 comment line")


@pytest.mark.parametrize(
    ("show", "shape"),
    [
        (lambda x: str(torch.from_numpy(x)), (2000,)),
        (lambda x: str(torch.from_numpy(x)), (40, 2, 50)),
        (repr, (99, 99)),
        (str, (500, 4)),
        (lambda x: str(pd.Series(x)), (99,)),
        (lambda x: str(pd.DataFrame(x)), (99, 30)),
    ],
)
def test_shortened_printouts_are_compared_where_they_show(show, shape):
    a = np.random.default_rng(0).standard_normal(shape)
    b = a.copy()
    b.flat[-1] += 1

    for other in (show(a), a):
        result = judged(show(a), other)
        assert result.verdict in ("identical", "fp32-rounding")
        assert "only a part" in result.summary
        assert result.assert_close is None
    assert judged(show(a), show(b)).verdict == judged(show(a), b).verdict == "not-rounding"


def test_printouts_that_were_shortened_differently_are_refused():
    with pytest.raises(InputError, match="not shortened with"):
        judged("[0.5, ..., 1.5]", "[0.5, 1.5, ..., 2.5, 3.5]")


def test_a_long_table_is_checked_to_its_last_cell():
    array = np.random.default_rng(0).standard_normal((20_000, 3)).astype(np.float32)
    text = pd.DataFrame(array).to_csv()
    assert judged(text, array).max_abs == 0

    lines = text.split("\n")
    lines[12_345] += "x"
    with pytest.raises(InputError, match=r"line 12346: '.*x' is not a number"):
        read("\n".join(lines))


def test_a_saved_topk_result_beside_a_version_string():
    file = io.BytesIO()
    torch.save({"top": torch.tensor([1.0, 3, 2]).topk(2), "torch": torch.__version__}, file)
    before = torch.serialization.get_safe_globals()
    sides = open_bytes(file.getvalue(), "file").read_all()

    assert {key: side.values.tolist() for key, side in sides.items()} == {
        "top.values": [3, 2],
        "top.indices": [1, 2],
    }
    assert set(torch.serialization.get_safe_globals()) == set(before)


def test_named_columns_are_matched_by_name():
    assert judged("x,y\n0.5,1.5\n2.5,3.5", "y,x\n1.5,0.5\n3.5,2.5").verdict == "identical"
