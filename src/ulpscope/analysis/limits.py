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
# A quantised module may be off by 12.5%, since its grid must span the tensor's largest value.
QUANTISED_GAP = 1 / 8
# Up to this many times an allowance, neither rounding nor a bug is clearly the likelier.
BORDER = 4
# Past this many times, the verdict that goes with that doubt is a fault.
MIDDLE_OF_BORDER = 2
# A narrow format's allowance is one layer's. A deep network may leave this many times as much.
DEEP_NETWORK = 8

# --- Which numbers make one tensor ---

# More numbers than this are data, such as a table's rows, whatever holds them.
MOST_SEPARATE = 256
# A function that returns a shorter list than this may mean unlike values, and not a run's steps.
SHORTEST_RUN = 8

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
# In a small tensor it must also come this often, since two equal values may be chance.
PLATEAU_COUNT = 3
# The smallest mask in common use is -10,000, which BF16 stores as -9,984.
MASK = -9_900
# A mask made of a dtype's lowest number keeps this share of it after a score is added, or a cast.
LOWEST_SHARE = 0.99
# Among millions of rounding errors, the worst is up to this many times their root mean square.
WORST_OVER_OVERALL = 8
# An element whose gap is over this many typical ones is an outlier, and its gap counts in full.
OUTLIER = 64
# An element this far off has no digit right either way. One side may even be all zeros.
LARGEST_GAP = 16
# Float32 leaves remainders up to this size when terms of everyday size cancel.
NEAR_ZERO = 2.0**-13
# A small value is also held against the largest of this many neighbours on each side.
SERIES_NEIGHBOURS = 4
# Past this gap it is in doubt. The tails of a softmax or a GELU lose digits, but keep two.
SERIES_GAP = 1 / 128
# A few values look widened only if this share of the other side's need more bits than they have.
FINER_SHARE = 3 / 4

# Decimal steps are not exact in binary, so printing's error is allowed for with this margin.
PRINTING_MARGIN = 1 + 1e-6
# A gap is one step of the last printed digit if it is within this share of that step.
ONE_DIGIT_WITHIN = 0.01

# --- Patterns ---

# Values in other places are looked for at this many elements, and probabilities in this many rows.
PROBES = 4096
ROWS_READ = 16
# A pattern is named only if undoing it leaves no more than this share of the gap.
REMAINDER = 1 / 16
# An index that is off is off by a few places at most.
LONGEST_SHIFT = 3
# A shift needs this many distinct values, and a dimension this many times as long as the shift.
FEWEST_SHIFTED = 3
# Sorting brings n unrelated values about sqrt(n) times closer. A permutation does this much better.
SORTING_MARGIN = 8
# A line is an offset, and not a scale, if allowing it a slope helps by less than this factor.
SLOPE_GAIN = 2
# A line is fitted to a group of values only if the group has this many distinct ones.
LINE_POINTS = 4
# A curve is read from this many points, and can't be told from fewer than the second number.
CURVE_POINTS = 512
FEWEST_CURVE_POINTS = 64
# A point is used only if its gap is this many steps. Smaller gaps repeat along a stretch of values.
CURVE_STEPS = 8
# Along a smooth curve, the gap typically changes by less than this share from point to point.
CURVE_JUMP = 1 / 8
# A gap counts as large beside the largest if it has this share of it.
LARGE_SHARE = 1 / 8
# A factor or a total is constant if it varies by less than this, which is two steps of BF16.
CONSTANT_WITHIN = 2.0**-6
# Dropout zeroes values of every size, but a ReLU that rounding tipped zeroes only tiny ones. So the
# median of the lost values must have this share of the median of the kept ones.
DROPPED_SIZE = 1 / 3
# Dropout scales what it keeps to make up for what it lost. It may miss by this share of the loss.
DROPOUT_IMBALANCE = 1 / 2
# A statistic counts as chance within this many of its standard errors.
CHANCE = 4
# Fewer values than this can't show that two sides are uncorrelated.
FEWEST_UNCORRELATED = 65
# An overflow inside a sum leaves NaN, and the true total may be only this share of the limit.
OVERFLOW_SHARE = 1 / 2
# Logits reach about 100, so they can be this many times their spread, which a softmax hides.
HIDDEN_OFFSET = 16
# Ties change no more than this share of a tensor's integers, unless one changes all that follows.
TIED_SHARE = 1 / 2

# --- From layer to layer ---

# A layer may multiply the gap that reaches it by this much. Attention comes nearest.
AMPLIFICATION = 8
# A layer whose weights or settings differ needs no such jump to be suspected.
AMPLIFICATION_IF_CHANGED = 2
# A gap this large leaves about one correct digit. A few operations seldom amplify rounding so far.
FAR_GAP = 1 / 16
# However much rounding reached a layer, an output with this share of its input's size is no zero.
LARGEST_REMAINDER = 1 / 16
# Code of more operations than this may be a loop, which can amplify rounding without limit.
SHORT_CODE = 64
# Runs that are this far apart have no digit left in which a further fault could show.
UNRELATED_GAP = 1 / 4
# Two runs took other routes to one result if a gap of at least the first size later shrinks by the
# second. A smaller gap may just be diluted, as by a residual connection.
LEAST_DETOUR = 1 / 128
DETOUR_SHRINKS = 1000
# If the next module differs between the runs too, it is no dilution. BF16 can show only this much.
SECOND_CHANGE_SHRINKS = 16
# Storing a result in a narrow dtype hands the next layer a gap of about this many of its steps.
STORED_STEPS = 1 / 8
# Rounding tips no more than this share of a ReLU's inputs, however large the gap before it.
MOST_TIPPED = 1 / 8
# However small that gap is, this many elements may be tipped by chance.
TIPPED_BY_CHANCE = 4
# In a tensor of up to this many elements, those few would be too large a share to excuse.
FEWEST_TO_TIP = 32
# A gradient that is zero in this share of its places has passed a ReLU or a maximum.
GATED_SHARE = 1 / 8
# One run's input is looked for at this many places in the other's batch.
MOST_WINDOWS = 20_000
# Modules are matched by name if this share of the smaller model's have a namesake that fits.
SHARED_NAMES = 0.8

# --- One model on two devices ---

# Below this error, which is a few steps of float32, a layer needs no closer look.
PLAINLY_ROUNDING = 2.0**-21
# Two float64 runs that are further apart than this have done other work, however they rounded.
SAME_IN_FLOAT64 = 2.0**-16
# One device is as exact as another if its error is at most this many times the other's.
AS_EXACT = 4
# Two runs that add in any order often agree by chance, so a cure is checked over this many more.
REPEATS = 6
# This many elements may wait in memory for their noise floor. Later layers are left in doubt.
MOST_MEASURED = 2**23
# A layer's noise floor comes from this many disturbed runs.
LAYER_RUNS = 5

# --- How far a disturbed run moves a result ---

# Every device rounds a half-precision result once, from float32, so most of theirs are the same.
# With this reach, in steps, a quarter of them move.
HALF_REACH = 2 / 3
# One addition rounds by up to half a step, and so by this many steps on average.
STEPS_PER_ADDITION = 1 / 4
# A tensor core adds this many products at a time, and cuts each such sum toward zero.
TENSOR_CORE_BLOCK = 8
# A value within this many steps of a whole number is taken to mean it, as in a bucket's index.
NEAR_WHOLE = 16
# A weight's gradient sums over the whole batch, but in parts of about this many terms.
LONGEST_PART = 4096
# To find eigenvalues or singular values, a GPU sweeps over the matrix about this many times.
SWEEPS = 16

# --- From those moves to a noise floor ---

# A ReLU that rounding tips makes a gradient jump. That is too rare for a few runs to show at every
# element, so each element that may jump gets at least this share of its tensor's largest floor.
JUMP_SHARE = 1 / 4
# In a pasted test, the worst of many elements must pass too, so it allows this many floors.
FLOORS_IN_A_PLAIN_TEST = 8

# --- What a floor's report points out ---

# Rounding counts as amplified once its gap is this many times what its format usually leaves.
AMPLIFIED = 4
# A weight is named if at least this share of its updates changed nothing.
LOST_SHARE = 1 / 2

# --- Judging a gap by a noise floor ---

# A noise floor comes from a few runs, and a device's kernels may round more than they did.
FLOORS = 4
# One ReLU that rounding tips, among a batch's thousands, can move a later loss by this much.
JUMP_GAP = 1 / 512
# An element below this share of its tensor's size may be what is left when larger terms cancel.
SMALL_ELEMENT = 1 / 16
# A floor is pooled over this many neighbours on each side, since a few runs may agree by chance.
FLOOR_NEIGHBOURS = 4
# Among a few values, pooling may raise an element's floor by no more than this factor.
MOST_BORROWED = 4
# To find the ties that a floor reaches, rounding is disturbed this many times as strongly.
TIE_REACH = 8
# Two draws of the same kind of rounding error differ in length by up to this factor.
CLEARLY_CLOSER = 1.25
# PyTorch cuts a longer sum into parts of about this many terms, and adds those up as a tree.
LONGEST_RUN = 64
# TF32 keeps 13 bits fewer than float32. That leaves a typical gap of at least the first number of
# float32 floors, after a very long sum, and of at most the second, after a very short one.
TF32_FLOORS = (32, 8192)
# The gaps that a float32 floor admits are at most about this share of a TF32 floor.
TF32_ROOM = 1 / 128

# --- Tolerances that are offered ---

# Other inputs give other gaps, so a tolerance is this many times the gaps seen. The first is tried
# first. A few values show little of how large a gap can get, so they get its square.
TOLERANCE_MARGINS = (4, 2)
# Unrelated values are about their spread apart, so a useful tolerance is under this share of it.
USEFUL_SHARE = 1 / 2
# Values whose median is this many times their spread are all far from zero.
FAR_FROM_ZERO = 2
