"""The problem behind each topic. The charts show the sums, so there is no other picture."""

from ulpscope.lab import Story
from ulpscope.scenarios.reduction_order.parameters import Params

_PROBLEMS = {
    "three": "On paper, the order of adding can't matter. But a computer keeps only so many "
    "digits, and rounds after every addition.",
    "tree": "A computer rounds after every addition, and a long sum can be added in many orders.",
    "many": "A computer rounds after every addition, so which order of adding is the most "
    "accurate?",
    "stall": "One user averaged millions of numbers with a running total, and a mean of 0.48 came "
    "out as 0.33.",
    "real": "A sum's last digit often differs between CPU and GPU, because each picks its own "
    "order of adding.",
}


def story(params: Params) -> Story:
    return Story(_PROBLEMS[params.topic], [])
