"""On an H100, `python -m tests.ops.digests` writes the digests and plans that the tests hold."""

import json
from pathlib import Path

import ulpscope
from tests.ops import networks
from tests.ops.cases import digest
from tests.ops.families import FAMILIES, case

PATH = Path(__file__).parents[1] / "data" / "h100_digests.json"
CASES = 90  # of each family


def main():
    digests = {
        family: " ".join(digest(case(family, seed).run("cuda")) for seed in range(CASES))
        for family in FAMILIES
    }
    for name in networks.NETWORKS:
        for layers in (None,) if name.startswith(("resnet", "mobilenet")) else (None, 2):
            model, input = networks.build(name, layers=layers)
            output = networks.output_of(name, model.cuda(), input.cuda())
            digests[name + " of 2 layers" * bool(layers)] = digest(output)
    PATH.write_text(json.dumps(digests, indent=1) + "\n")


def record():
    networks.RECORDING.unlink(missing_ok=True)
    for name in networks.RECORDED:  # with other weights and data than those of the digests
        print(ulpscope.record(*networks.build(name, seed=0, layers=1), path=networks.RECORDING))


if __name__ == "__main__":
    main()
    record()
