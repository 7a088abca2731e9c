"""What each scenario's words commit it to: a phrase, and what must then be true of the run."""

from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass(frozen=True)
class Run:
    params: Any
    device: Any
    result: Any

    def __getattr__(self, name):
        """A metric, or else a table."""
        return (self.result.tables | dict(self.result.metrics))[name]

    def layers_in_tf32(self, version):
        allowed = self.params.conv_tf32 if version == "Conv" else self.params.matmul_tf32
        rows = self.versions.set_index(["version", "allowed"])
        return rows.loc[(version, allowed), "tf32_in"]

    @property
    def failed(self):
        return self.result.tables["trials"].query("failed")

    def worst_trial_in(self, tf32):
        trials = self.result.tables["trials"]
        return int(trials.loc[trials[trials.tf32 == tf32].max_abs.idxmax(), "trial"])

    def curve(self, format):
        return self.errors.query(f"series == '{format}'")[["low", "count"]].fillna(0).to_numpy()

    @property
    def stored(self):
        return self.formats.set_index("format").loc[self.params.format.upper(), "stored"]

    @property
    def first_distance(self):
        distances = self.distances.query(f"seed == {self.params.seed}").distance
        return distances[distances > 0].iloc[0]


LEAST_NORMAL = {"fp16": 2.0**-14, "e5m2": 2.0**-14, "e4m3": 2.0**-6}

# The phrases are regular expressions. Their groups follow the run as arguments.
CLAIMS = {
    "batch-size": {
        "switches to a TF32 kernel": lambda r: r.used_tf32 and not r.used_tf32_alone,
        "picks a TF32 kernel": lambda r: r.used_tf32 and r.used_tf32_alone,
        "the single sample that gets": lambda r: r.used_tf32_alone and not r.used_tf32,
        "keeps to float32|picks a float32": lambda r: (
            not r.used_tf32 and r.first_sample_error < 2e-4
        ),
        "With TF32 off": lambda r: not r.params.allows_tf32,
        "the same bits alone": lambda r: r.first_sample_max_abs == 0,
        "used float32 every time": lambda r: not r.batches.tf32.any(),
        "used TF32 every time": lambda r: r.batches.query("series == 'GPU'").tf32.all(),
        "rounding to TF32 is": lambda r: r.device_error > 5 * r.cpu_error,
    },
    "tf32": {
        "lies on float32's": lambda r: np.array_equal(r.curve("FP32"), r.curve("TF32")),
        "changed the kernel": lambda r: r.rel_l2_tf32 != r.rel_l2_fp32,
        "picks a float32 kernel|has no TF32": lambda r: r.rel_l2_tf32 < 1e-5,
        "lost nothing": lambda r: r.used_tf32 and r.rel_l2_tf32 == 0,
        "outputs overflow": lambda r: np.isinf(r.formats.set_index("format").rel_l2["FP16"]),
        "× as much": lambda r: r.used_tf32 and r.rel_l2_tf32 > r.rel_l2_fp32,
    },
    "linear-vs-conv": {
        "Both (?:probably )?ran in TF32:": lambda r: (
            r.layers_in_tf32("Conv") == r.layers_in_tf32("Linear") == "both layers"
        ),
        "Only the conv": lambda r: r.conv_error > 5 * r.linear_error and not r.linear_used_tf32,
        "Only the Linear": lambda r: r.linear_error > 5 * r.conv_error and not r.conv_used_tf32,
        "Neither (?:probably )?ran": lambda r: max(r.conv_error, r.linear_error) < 1e-6,
        "both flags are off": lambda r: not (r.params.conv_tf32 or r.params.matmul_tf32),
        "in ((?:both|neither|the) [a-z ]+) of the Linear version": lambda r, where: (
            r.layers_in_tf32("Linear") == where
        ),
        "A sum of gaps grows": lambda r: r.sum_abs > 0,
    },
    "fuzzed-conv": {
        r"(\d+) of \d+ trials? failed the": lambda r, count: int(count) == len(r.failed),
        "TF32 is (?:probably )?not the cause": lambda r: (
            not r.failed.tf32.any() and not r.failed.failed_scaled.any()
        ),
        "every failure": lambda r: r.failed.tf32.all(),
        "none used TF32": lambda r: r.tf32_trials == 0,
        r"in a TF32 kernel, [^:]*: that is trial (\d+)": lambda r, trial: (
            r.worst_trial_in(True) == int(trial)
        ),
        r"the sum's order: that is trial (\d+)": lambda r, trial: (
            r.worst_trial_in(False) == int(trial)
        ),
        r"every trial has (\d+) channels": lambda r, count: (
            set(r.result.tables["trials"].channels) == {int(count)}
        ),
    },
    "training-drift": {
        "the gap grew": lambda r: r.final_distance > r.first_distance,
        "has not grown": lambda r: r.final_distance <= r.first_distance,
        "No drift": lambda r: r.final_distance == 0,
        "never started from the same": lambda r: r.initial_distance > 0.5,
        "started from the same weights,": lambda r: r.initial_distance == 0,
        "recorded earlier": lambda r: r.result.provenance.source == "recorded",
        "Live training": lambda r: r.result.provenance.source != "recorded",
    },
    "layer-placement": {
        "can hide gaps": lambda r: r.max_abs > 0,
        r"needs (\d+) transfers": lambda r, count: r.transfers == int(count),
        "by rounding to TF32": lambda r: r.most_error_added > 2e-5,
        "than float32's own rounding": lambda r: r.most_error_added < 2e-6,
        "Every layer ran on the CPU": lambda r: r.layers_on_gpu == r.transfers == 0,
        r"PyTorch stops at (\w+)": lambda r, layer: r.route.stage.iloc[-1] == layer,
    },
    "reduction-order": {
        "Every order gives": lambda r: r.ab_first == r.bc_first == r.ac_first,
        "One order gives": lambda r: len({r.ab_first, r.bc_first, r.ac_first}) > 1,
        "the total is exact": lambda r: r.error == 0,
        r"(\d+) different totals": lambda r, count: r.distinct_totals == int(count),
        "it stalls at": lambda r: r.stalled and r.total < r.exact,
        "proves it, bit for bit": lambda r: r.sides.proved.all(),
    },
    "mantissa": {
        "holds .* exactly:": lambda r: getattr(r, f"error_{r.params.format}") == 0,
        "underflows to (-?)0": lambda r, sign: r.stored == 0 and np.signbit(r.stored) == bool(sign),
        "is subnormal there": lambda r: (
            0 < abs(r.stored) < LEAST_NORMAL.get(r.params.format, 2e-38)
        ),
        "overflows to (inf|NaN)": lambda r, _: not np.isfinite(r.stored),
        "gave the same bits": lambda r: (
            r.params.format == "fp32" or r.params.gpu == r.device.key == "h100"
        ),
    },
    "other-causes": {
        r"drawn here took (\d+) value": lambda r, count: r.runs.error.nunique() == int(count),
        "on the image's border": lambda r: r.gap_float64 > 0.01,
        "With the bug gone": lambda r: r.pixels.gap.max() < 1e-5,
        "moved by more than": lambda r: r.max_abs > 0,
        "None of the .* predictions flips": lambda r: r.flips == 0,
        "The row has the same bits": lambda r: r.max_abs == 0,
        "All 256 quotients": lambda r: (r.quotients["cpu"] == r.quotients["device"]).all(),
        r"other bits on the GPU for (\d+)": lambda r, count: (
            np.count_nonzero(r.steps.query("function == 'exp'").ulps) == int(count)
        ),
        "both layers repeat": lambda r: r.params.fixed and r.dropout_gap == 0,
    },
}
