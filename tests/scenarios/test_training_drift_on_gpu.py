import pytest

from ulpscope.devices.catalog import open_device
from ulpscope.scenarios.training_drift import SCENARIO
from ulpscope.steps import finish

pytestmark = pytest.mark.gpu
EPOCHS = 50


@pytest.mark.parametrize(
    ("preset", "low", "high"),
    [
        ("as-reported", 1, 2),
        ("same-weights", 1e-9, 1e-3),
        ("tf32", 1e-4, 0.5),
        ("float64", 1e-18, 1e-12),
        ("nothing", 0, 0),
    ],
)
def test_live_twins_drift_as_far_as_their_cause_allows(preset, low, high):
    params = SCENARIO.params(preset, epochs=EPOCHS, seeds=1)
    result = finish(SCENARIO.experiment(params, open_device("cuda")))
    distances = result.tables["distances"].set_index("epoch").distance
    print(f"\n{preset}: " + ", ".join(f"epoch {e}: {distances[e]:.1e}" for e in (0, 1, EPOCHS)))
    assert result.provenance.source == "measured"
    assert (distances[0] == 0) == (preset != "as-reported")
    assert low <= distances[EPOCHS] <= high
