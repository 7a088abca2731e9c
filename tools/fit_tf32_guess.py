"""Fit the trees that guess whether an H100 runs a convolution in TF32.

`python -m tools.fit_tf32_guess [MORE.npz ...]` needs scikit-learn, and no GPU. It reads
`tools/tf32_choices.npz` and any more tables from `tools.measure_tf32`, writes the trees into the
package, and prints how they do on the convolutions that it left out of the fit.
"""

import sys
from collections import defaultdict
from pathlib import Path

import numpy as np
from sklearn.ensemble import HistGradientBoostingClassifier

from tools.everyday_convs import call_of_row, kind_of
from ulpscope.ops.dot import tf32_guess

MEASUREMENTS = Path(__file__).with_name("tf32_choices.npz")
HELD_OUT = 20_000
BAND_STARTS = [0.5, 0.7, tf32_guess.SURE, 0.99]


def measured(paths):
    """Each distinct conv that cuDNN chose a kernel for, in a fixed random order."""
    rows = np.unique(np.concatenate([np.load(path)["columns"].T for path in paths]), axis=0)
    points, answers, kinds, seen = [], [], [], set()
    for *row, answer in np.random.default_rng(0).permutation(rows).tolist():
        call = call_of_row(row)
        # PyTorch adds a bias after cuDNN's kernel, so a conv with one is the same conv.
        key = (*row[:6], *row[7:])
        if tf32_guess.has_pytorchs_own_kernel(call):
            assert not answer, call
        elif key not in seen:
            seen.add(key)
            points.append(np.array(tf32_guess.features(call), np.float32))
            answers.append(answer)
            traits = {"with a bias": call.bias, "grouped": call.geometry.groups > 1}
            traits |= {"channels last": call.layout, kind_of(call): True, "all": True}
            kinds.append([name for name, holds in traits.items() if holds])
    return np.array(points), np.array(answers, bool), kinds


def as_arrays(model):
    trees = [tree.nodes for (tree,) in model._predictors]
    nodes = np.concatenate(trees)
    places, is_leaf = np.concatenate([np.arange(len(tree)) for tree in trees]), nodes["is_leaf"] > 0
    return {
        "start": model._baseline_prediction.item(),
        "depth": nodes["depth"].max(),
        "roots": np.flatnonzero(places == 0),
        "feature": nodes["feature_idx"].astype(np.uint8),
        "threshold": nodes["num_threshold"].astype(np.float32),
        "value": np.where(is_leaf, nodes["value"], 0).astype(np.float16),
        **{s: np.where(is_leaf, 0, nodes[s] - places).astype(np.int16) for s in ("left", "right")},
    }


def main():
    points, answers, kinds = measured([MEASUREMENTS, *sys.argv[1:]])
    model = HistGradientBoostingClassifier(
        learning_rate=0.12,
        max_iter=350,
        max_leaf_nodes=160,
        max_depth=16,
        l2_regularization=2.0,
        early_stopping=False,
        random_state=0,
    )
    stored = as_arrays(model.fit(points[HELD_OUT:], answers[HELD_OUT:]))
    trees = tf32_guess.unpacked(stored)
    chances = np.array([tf32_guess.chance_of_tf32(trees, point) for point in points[:HELD_OUT]])
    is_right = (chances > 0.5) == answers[:HELD_OUT]
    bands = np.searchsorted(BAND_STARTS, np.maximum(chances, 1 - chances), "right") - 1
    share_right = [is_right[bands == band].mean() for band in range(len(BAND_STARTS))]
    limits = {"largest": points.max(axis=0), "band_starts": BAND_STARTS}
    np.savez_compressed(tf32_guess.PATH, **stored, **limits, share_right=share_right)

    groups = defaultdict(list)
    for names, band, right in zip(kinds, bands, is_right, strict=False):
        for name in [*names, f"confidence from {BAND_STARTS[band]}"]:
            groups[name].append(right)
    print(f"Fitted to {len(points) - HELD_OUT:,} convolutions. Right on the others:")
    for name, rights in sorted(groups.items()):
        print(f"  {name}: {np.mean(rights):.2%} of {len(rights):,}")


if __name__ == "__main__":
    main()
