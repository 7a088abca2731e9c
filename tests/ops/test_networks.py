"""Whole networks have the bits that a real H100 gave.

The transformers are cut to two layers, which make every call that the others do.
`benchmarks/networks.py` checks them at full depth.
"""

import json

import pytest

import ulpscope
from tests.ops import digests, networks
from tests.ops.cases import digest

DIGESTS = json.loads(digests.PATH.read_text())


@pytest.mark.filterwarnings("ignore:.*past_key_values")
@pytest.mark.parametrize("name", networks.NETWORKS)
def test_a_network_has_the_bits_that_an_h100_gave(name):
    model, input = networks.build(name, layers=2)
    if name == "vit" and hasattr(model.vit, "encoder"):
        pytest.skip("weights are seeded by name, and this release of transformers has other names")
    with ulpscope.emulate(networks.RECORDING if name in networks.RECORDED else "h100") as log:
        output = networks.output_of(name, model, input)
    assert log.inexact == []
    assert digest(output) == DIGESTS.get(f"{name} of 2 layers", DIGESTS[name])
