"""Every limit that a verdict rests on, each with its reason.

A gap here is relative: it is set against the size of the numbers that rounding worked on.
`relative.py` says how.
"""

from ulpscope.analysis.verdicts import Precision

# --- What a format's rounding leaves ---

# The distance from 1 to the next number up, from the finest format to the coarsest.
STEP: dict[Precision, float] = {
    "fp64": 2.0**-52,
    "fp32": 2.0**-23,
    "tf32": 2.0**-10,
    "fp16": 2.0**-10,
    "bf16": 2.0**-7,
}
# A sum in float32 rounds at every addition, so long sums and deep networks reach many steps.
FLOAT32_STEPS = 32
# Float64 is chosen for long or delicate work, and has steps to spare.
FLOAT64_STEPS = 1024
# Narrower formats round only the inputs and the outputs of a sum, which itself stays in float32.
NARROW_STEPS = 2
# The int8 grid is about as fine as BF16, but it must span a tensor's largest value.
QUANTISED_GAP = 1 / 8
# Up to this many times an allowance, neither rounding nor a bug is clearly the likelier.
BORDER = 4

# --- How a gap is measured ---

# Fewer values than this have no spread or median worth the name.
FEW = 8
# Medians and patterns come from this many elements. The worst gap comes from all of them.
SAMPLE_SIZE = 2**14
# The size of a row's values is read from at least this many of them, and so is a column's.
NEIGHBOURS = 64
# High enough to look past an activation's small values, and low enough to miss outlier channels.
UPPER_QUANTILE = 7 / 8
# An offset that a row shares is rounded too, but only once, and not at each term of a sum.
OFFSET_WEIGHT = 1 / 8
# The running totals of a sum grow past its terms, by about this factor.
TOTAL_OVER_TERM = 4
# A value that both sides share in this share of the places is a mask, a ReLU's zero or a clamp.
PLATEAU_SHARE = 1 / 50
# The smallest mask in common use is -10,000, which BF16 stores as -9,984.
MASK = -9_900
# Among millions of rounding errors, the worst is up to this many times their root mean square.
WORST_OVER_OVERALL = 8
# An element with more than this many typical gaps is not one of that crowd, and counts in full.
OUTLIER = 64
# An element this far off has no digit right either way. One side may even be all zeros.
LARGEST_GAP = 16
# Float32 leaves remainders up to this size when terms of everyday size cancel.
NEAR_ZERO = 2.0**-13

# --- Patterns ---

# A pattern is named only if undoing it leaves no more than this share of the gap.
REMAINDER = 1 / 16
# An index that is off is off by a few places at most.
LONGEST_SHIFT = 3
# A curve is read from this many points, and needs an eighth of them.
CURVE_POINTS = 512
# A statistic counts as chance within this many of its standard errors.
CHANCE = 4
# What is left after cancellation uses no more than this share of a format's bits.
CANCELLED_BITS = 5 / 8
# Logits reach about 100, so they can be this many times their spread, which a softmax hides.
HIDDEN_OFFSET = 16

# --- From layer to layer ---

# A layer may multiply the gap that reaches it by this much. Attention comes nearest.
AMPLIFICATION = 8
# A layer whose weights or settings differ needs no such jump to be suspected.
AMPLIFICATION_IF_CHANGED = 2
# A gap this large leaves about one correct digit. A few operations seldom amplify rounding so far.
FAR_GAP = 1 / 16
# Code of more operations than this may be a loop, which can amplify rounding without limit.
SHORT_CODE = 64
# Runs that are this far apart have no digit left in which a further fault could show.
UNRELATED_GAP = 1 / 4
# A later gap this many times smaller shows that the runs took two routes to one result.
UNDONE = 1000
# Modules are matched by name if this share of the smaller model's have a namesake that fits.
SHARED_NAMES = 0.8

# --- Measured rounding ---

# Below this error, which is a few steps of float32, a layer needs no closer look.
PLAINLY_ROUNDING = 2.0**-21
# Two float64 runs that are further apart than this have done other work, however they rounded.
SAME_IN_FLOAT64 = 2.0**-16
# A noise floor comes from a few runs, and a device's kernels may round more than they did.
FLOORS = 4
# A floor is pooled over this many neighbours on each side, since a few runs may agree by chance.
FLOOR_NEIGHBOURS = 4
# To find the ties that a floor reaches, rounding is disturbed this many times as strongly.
TIE_REACH = 8
# One device is as exact as another if its error is at most this many times the other's.
AS_EXACT = 4
# Two draws of the same kind of rounding error differ in length by up to this factor.
CLEARLY_CLOSER = 1.25

# --- Tolerances that are offered ---

# Other inputs give other gaps, so a tolerance is this many times the gaps seen. The first is tried
# first. A few values show little of how large a gap can get, so they get its square.
TOLERANCE_MARGINS = (4, 2)
