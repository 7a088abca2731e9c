"""On an H100, `python -m tests.ops.digests` writes the digests and plans that the tests hold."""

import json
from itertools import product
from pathlib import Path

import ulpscope
from tests.ops import networks, trainings
from tests.ops.cases import digest
from tests.ops.families import FAMILIES, case
from ulpscope.traces.flags import Flags, applied

PATH = Path(__file__).parents[1] / "data" / "h100_digests.json"
CASES = 90  # of each family


def of_family(family):
    return " ".join(digest(case(family, seed).run("cuda")) for seed in range(CASES))


def of_training(name, seed=1, device="cuda"):
    """The weights after 100 steps."""
    subject, data = trainings.build(name, seed, device), trainings.batches(name, seed, 100, device)
    return digest(trainings.train(*subject, data, seed))


def of_drift(seed, epochs, tf32, device="cuda"):
    with applied(Flags(matmul_tf32=tf32)):
        return digest(trainings.drift(seed, epochs, device))


def drift_key(seed, epochs, tf32):
    return f"drift, seed {seed}, {epochs} epochs" + ", TF32" * tf32


def record_step(name, path):
    subject, (batch,) = trainings.build(name, 0), trainings.batches(name, 0, 1)
    return ulpscope.record(trainings.step, *subject, *batch, path=path)


def write_digests():
    digests = {family: of_family(family) for family in FAMILIES}
    for name in networks.NETWORKS:
        for layers in (None,) if name.startswith(("resnet", "mobilenet")) else (None, 2):
            model, input = networks.build(name, layers=layers)
            output = networks.output_of(name, model.cuda(), input.cuda())
            digests[name + " of 2 layers" * bool(layers)] = digest(output)
    digests |= {name: of_training(name) for name in trainings.EXACT}
    for run, tf32 in product((trainings.SHORT_DRIFT, *trainings.LONG_DRIFTS), (False, True)):
        digests[drift_key(*run, tf32)] = of_drift(*run, tf32)
    PATH.write_text(json.dumps(digests, indent=1) + "\n")


def write_plans():
    """They are found with other weights and data than those of the digests."""
    networks.RECORDING.unlink(missing_ok=True)
    for name in networks.RECORDED:
        print(ulpscope.record(*networks.build(name, seed=0, layers=1), path=networks.RECORDING))
    trainings.RECORDING.unlink(missing_ok=True)
    for name in trainings.EXACT:
        print(record_step(name, trainings.RECORDING))


if __name__ == "__main__":
    write_digests()
    write_plans()
