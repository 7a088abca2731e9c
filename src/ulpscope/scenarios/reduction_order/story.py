"""The problem behind each topic, and a picture of its sum."""

from ulpscope.lab import Data, Operation, Story
from ulpscope.scenarios.reduction_order.parameters import ORDERS, Params, precision
from ulpscope.scenarios.reduction_order.revealing import SIDE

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
    def adding(how: str) -> Operation:
        return Operation(f"Add in {precision(params).__name__}", how, marked=True)

    row: list[Data | Operation]
    if params.topic == "three":
        row = [Data("a, b, c", f"{params.a}; {params.b}; {params.c}"), adding("in each order")]
        row.append(Data("Totals"))
    elif params.topic == "tree":
        row = [Data("Random numbers", (params.terms,)), adding(ORDERS[params.order].lower())]
        row.append(Data("One total"))
    elif params.topic == "many":
        row = [Data("Random numbers", (params.count,)), Operation("Shuffle")]
        row += [Data("Lists", (params.shuffles, params.count)), adding("in five orders")]
        row.append(Data("Totals", (params.shuffles, len(ORDERS))))
    elif params.topic == "stall":
        row = [Data("Total and number", f"0 and {params.addend:g}")]
        row += [adding(f"{params.millions} million times"), Data("The final total")]
    else:
        length, is_sum = int(params.length), params.operation == "sum"
        row = [Data("A probe", (length,) if is_sum else (SIDE, length))]
        row.append(Operation("torch.sum" if is_sum else "Matmul", "on each device", marked=True))
        row += [Data("How many 1s were lost"), Operation("Repeat"), Data("The tree of additions")]
    return Story(_PROBLEMS[params.topic], [row], "The dashed step rounds.")
