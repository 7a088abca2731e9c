from collections import namedtuple

import numpy as np
import pytest
import torch

from ulpscope.nested import is_list_of_numbers


@pytest.mark.parametrize(
    "value",
    [
        [1, 2.5, True, 1j],
        ([1, 2], (3, 4)),
        [np.float16(1), np.True_, np.array(2.0)],
        [torch.tensor(1.0, requires_grad=True), 2],
        torch.Size([2, 3]),
    ],
)
def test_lists_of_numbers(value):
    assert is_list_of_numbers(value)


@pytest.mark.parametrize(
    "value",
    [
        1.0,
        "12",
        [],
        [[], []],
        [[1, 2], [3]],
        [[1], 2],
        [1, None],
        [1, "2"],
        [np.array("a")],
        [torch.ones(1)],
        torch.ones(2),
        namedtuple("Pair", "x y")(1, 2),
        [torch.ones(2).max(0)],
    ],
)
def test_other_values(value):
    assert not is_list_of_numbers(value)


def test_a_list_that_holds_itself_is_no_list_of_numbers():
    value = []
    value += [value, value]

    assert not is_list_of_numbers(value)
