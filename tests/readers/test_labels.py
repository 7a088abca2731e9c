"""Tables with text beside their numbers."""

import numpy as np
import pandas as pd
import pytest

from ulpscope import InputError
from ulpscope.readers import open_bytes

VALUES = [[0.5, -1.25], [2.5, np.nan], [3.5, 4.5]]
TEXTS = {
    "words": ["cat", "big dog", "a, b; c|d"],
    "files": ["001.png", "002.png", "003.png"],
    "hashes": ["3fa85f64", "12345678", "c963f66a"],
    "tokens": ["the", "##ing", "cat"],
    "dates": ["2024-05-01", "2024-05-02", "2024-05-03"],
    "dotted dates": ["01.05.2024", "02.05.2024", "03.05.2024"],
    "times": ["2024-05-01 12:30:01.5", "2024-05-01 12:30:02.5", "2024-05-01 12:30:03.5"],
    "prompts": ['Say "hi",\nthen stop', "a\n\nb", "c"],
    "remarks": ["", "best", ""],
}


def read(text):
    return open_bytes(text.encode(), "text").read()


@pytest.mark.parametrize("kind", TEXTS)
@pytest.mark.parametrize("position", [0, 1, 2])
@pytest.mark.parametrize(
    "style",
    [
        {},
        {"index": False},
        {"index": False, "header": False},
        {"index": False, "sep": ";", "decimal": ","},
        {"index": False, "sep": "\t"},
    ],
    ids=str,
)
def test_a_text_column_is_left_out_and_noted(kind, position, style):
    frame = pd.DataFrame(VALUES, columns=["x", "y"])
    frame.insert(position, "label", TEXTS[kind])
    side = read(frame.to_csv(**style))

    np.testing.assert_array_equal(side.values, VALUES)
    has_names = style.get("header", True)
    column = "'label'" if has_names else position + 1
    assert any(f"left out the text in column {column}," in note for note in side.notes)
    assert side.column_names == (("x", "y") if has_names else ())


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("0,1,label\n0.5,1.5,cat\n2.5,3.5,dog", [[0.5, 1.5], [2.5, 3.5]]),
        (",0,1,label\n0,0.5,1.5,cat\n1,2.5,3.5,dog", [[0.5, 1.5], [2.5, 3.5]]),
        ("name,0,1\ncat,0.5,1.5\ndog,2.5,3.5", [[0.5, 1.5], [2.5, 3.5]]),
        ("name,class\ncat,0\ndog,7", [0, 7]),
        ("cat,0\ndog,7", [0, 7]),
        ("name,x\ncat,\ndog,0.5", [np.nan, 0.5]),
        ("name,split,x,ok\ncat,train,0.5,yes\ndog,test,1.5,no", [0.5, 1.5]),
        ("x,name\n0.5,cat", 0.5),
        ('name,x\n5" nail,0.5\n7" nail,1.5', [0.5, 1.5]),
        ("name,loss,x\ncat,tensor(0.5),2\ndog,tensor(nan),3", [[0.5, 2], [np.nan, 3]]),
        ("loss,x\n" + '"tensor(0.5, grad_fn=<NegBackward0>)",2.5\n' * 2, [[0.5, 2.5]] * 2),
        (str(pd.DataFrame({"x": [0.5, 1.5], "name": ["a", "b"]})), [0.5, 1.5]),
    ],
)
def test_headers_are_told_from_labelled_rows(text, expected):
    np.testing.assert_array_equal(read(text).values, expected)


def test_a_shortened_frame_with_a_text_column():
    side = read(str(pd.DataFrame({"name": ["cat"] * 99, "x": np.arange(99) + 0.5})))

    assert side.values.ravel().tolist() == [0.5, 1.5, 2.5, 3.5, 4.5, 94.5, 95.5, 96.5, 97.5, 98.5]


@pytest.mark.parametrize(
    ("column", "message"),
    [
        (["0.5", "1.5", "2.5x"], "line 4: '2.5x'"),
        (["oops", "1.5", "2.5"], "line 2: 'oops'"),
        (["1", "l2", "3"], "line 3: 'l2'"),
        (["failed", "failed", "2.5"], "line 2: 'failed'"),
        (["nan", "oops", "nan"], "line 3: 'oops'"),
        (["12ms", "15ms", "9ms"], "line 2: '12ms'"),
        (["(0.5)", "(1.5)", "(2.5)"], "line 2: '.0.5.'"),
        (["about 0.5", "1.5", "2.5"], "line 2: 'about 0.5'"),
    ],
)
@pytest.mark.parametrize("row", ["cat,{},0.5", "{},0.5,cat", "0.5,cat,{}"])
def test_a_column_of_numbers_with_typos_is_never_left_out(column, message, row):
    with pytest.raises(InputError, match=message):
        read("\n".join(["a,b,c", *map(row.format, column)]))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('name,x\n"two\nlines",0.5\ncat,1.5\ndog,oops', "line 5: 'oops'"),
        ("name,x,y\ncat,0.5\ndog,1.5,2.5", "line 3 has 3 cells, but line 2 has 2"),
        ("oops,0.5,cat\n1.5,2.5,dog\n3.5,4.5,emu", "line 1: 'oops'"),
        ("0,label\n0.5,cat\n1.5,dog", "pandas' header or a row of data"),
    ],
)
def test_a_faulty_row_among_labelled_ones_is_named(text, message):
    with pytest.raises(InputError, match=message):
        read(text)
