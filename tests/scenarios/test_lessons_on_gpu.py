import pytest

from ulpscope.devices.catalog import open_device
from ulpscope.scenarios import mantissa, other_causes
from ulpscope.scenarios.reduction_order.parameters import LENGTHS
from ulpscope.scenarios.reduction_order.revealing import reveal_matmul, reveal_sum
from ulpscope.steps import finish
from ulpscope.traces.provenance import Source

pytestmark = pytest.mark.gpu


@pytest.fixture
def gpu():
    return open_device("cuda")


def run(lesson, device, preset=None, **values):
    return finish(lesson.SCENARIO.experiment(lesson.SCENARIO.params(preset, **values), device))


@pytest.mark.parametrize("length", [int(each) for each in LENGTHS])
def test_the_tree_of_a_sum_is_proved(gpu, length):
    found = reveal_sum(gpu, length).value
    on_cpu = reveal_sum(open_device("cpu"), length).value
    print(f"\nsum {length}: {found.matched}/{found.trials}, CPU {on_cpu.matched}")
    print(found.tree.encode()[:160], "| depth", found.tree.depth)
    assert found.proved


@pytest.mark.parametrize("tf32", [False, True])
@pytest.mark.parametrize("length", [int(each) for each in LENGTHS])
def test_the_tree_of_a_matmul_is_proved_and_is_the_emulators(gpu, length, tf32):
    found = reveal_matmul(gpu, length, tf32).value
    print(f"\nmatmul {length} tf32={tf32}: {found.matched}/{found.trials}, {found.unit}")
    print(found.tree.encode()[:120], "| depth", found.tree.depth)
    assert found.proved
    emulator = open_device("h100")
    emulated = reveal_matmul(emulator, length, tf32)
    if emulated.provenance.source is Source.EMULATED and emulator.name == gpu.name:
        assert emulated.value.tree == found.tree


def test_a_real_matmul_confirms_the_traced_step(gpu):
    if "H100" not in gpu.name:
        pytest.skip("the lesson checks its step only on the GPU that it names")
    results = [run(mantissa, gpu, "one-step", seed=seed, spread=seed % 9) for seed in range(30)]
    print("\nsteps confirmed:", sum(result.metrics["checked"] for result in results), "of 30")
    assert all(result.metrics["checked"] for result in results)


@pytest.mark.parametrize(
    ("preset", "cured"),
    [
        ("seeds", {"differing": 0}),
        ("atomics", {"distinct_results": 1}),
        ("division", {"differing": 0}),
        ("division-169", {"differing": 0}),
        ("in-place", {"cpu_last_pass": 1, "device_last_pass": 1}),
        ("fused", {"differing": 0}),
        ("batch", {"max_abs": 0}),
        ("training-mode", {"dropout_gap": 0, "batch_norm_gap": 0}),
        ("near-tie", {"flips": 0}),
        ("planted-bug", {"gap_float64": pytest.approx(0, abs=1e-14)}),
    ],
)
def test_each_cause_shows_and_its_fix_cures_it(gpu, preset, cured):
    shown, fixed = (run(other_causes, gpu, preset, fixed=each) for each in (False, True))
    print(f"\n{shown.finding}\n  {dict(shown.metrics)}\n  fixed: {fixed.finding}")
    assert other_causes.SCENARIO.preset(preset).holds(shown)
    assert {name: fixed.metrics[name] for name in cured} == cured
