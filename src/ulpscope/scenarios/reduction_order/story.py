"""The problem behind each topic, and a picture of its sum."""

from ulpscope.lab import Data, Operation, Story
from ulpscope.scenarios.reduction_order.parameters import ORDERS, Params, precision
from ulpscope.scenarios.reduction_order.revealing import SIDE

_OPENING = (
    "People often find that a sum differs between CPU and GPU in its last digit or two. On paper "
    "the order of adding can't matter, but a computer rounds after every addition. "
)


def story(params: Params) -> Story:
    def adding(how: str) -> Operation:
        return Operation(f"Add in {precision(params).__name__}", how, marked=True)

    row: list[Data | Operation]
    if params.topic == "three":
        ending = "Three numbers are enough to show it."
        row = [Data("a, b, c", f"{params.a}; {params.b}; {params.c}"), adding("in each grouping")]
        row.append(Data("Three totals"))
    elif params.topic == "tree":
        ending = "Here every addition of one short sum is drawn."
        row = [Data("Random numbers", (params.terms,)), adding(ORDERS[params.order].lower())]
        row.append(Data("One total"))
    elif params.topic == "many":
        ending = "Here one long list is shuffled and summed many times, to see the spread."
        row = [Data("Random numbers", (params.count,)), Operation("Shuffle")]
        row += [Data("Lists", (params.shuffles, params.count)), adding("in five orders")]
        row.append(Data("Totals", (params.shuffles, len(ORDERS))))
    elif params.topic == "stall":
        ending = "It can be far worse: one user's mean of 0.48 came out as 0.33, on the CPU."
        row = [Data("Total and number", f"0 and {params.addend:g}")]
        row += [adding(f"{params.millions} million times"), Data("The final total")]
    else:
        ending = "So which order does each device really use? It can be found by probing."
        length, is_sum = int(params.length), params.operation == "sum"
        row = [Data("A probe", (length,) if is_sum else (SIDE, length))]
        row.append(Operation("torch.sum" if is_sum else "Matmul", "on each device", marked=True))
        row += [Data("How many 1s were lost"), Operation("Repeat"), Data("The tree of additions")]
    return Story(_OPENING + ending, [row], "Each addition in the dashed step may round.")
