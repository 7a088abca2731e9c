import pytest
import torch

import ulpscope
from ulpscope.devices.catalog import open_device
from ulpscope.ops.dot.call import DotCall
from ulpscope.recordings.networks import (
    TRANSFORMERS,
    from_transformers,
    network_input,
    seeded,
    transformer_calls,
)
from ulpscope.recordings.recording import shipped_recording
from ulpscope.recordings.resnet import resnet50


def test_every_listed_linear_has_an_exact_plan():
    recorded = shipped_recording().calls
    assert [call for call in transformer_calls() if not recorded[call].exact] == []


@pytest.mark.parametrize("name", TRANSFORMERS)
def test_the_listed_linears_are_those_that_transformers_makes(name):
    pytest.importorskip("transformers")
    kind, settings = TRANSFORMERS[name]
    model = from_transformers(kind, **settings | {"num_hidden_layers": 1})
    trace = open_device("cpu").run(model, network_input(name, batch=3, tokens=5)).trace
    calls = {event.call for event in trace.calls if isinstance(event.call, DotCall)}
    linears = {call for call in calls if call.geometry.op == "linear"}
    assert len(linears) >= 4
    assert linears <= set(transformer_calls())


def test_resnet50_has_its_published_size():
    assert sum(each.numel() for each in resnet50().parameters()) == 25_557_032


def test_a_row_of_a_recorded_linear_changes_with_its_batch():
    layer, x = (
        seeded(torch.nn.Linear(576, 576, bias=False)),
        seeded(torch.nn.Linear(576, 40)).weight,
    )
    with torch.no_grad(), ulpscope.emulate("h100") as log:
        alone, together = (layer(rows)[0] for rows in (x[:1], x))
    assert log.exact
    assert not torch.equal(alone, together)
