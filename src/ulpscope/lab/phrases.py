"""Words that several pages share."""

TF32_IN_BRIEF = "TF32, a faster mode that rounds inputs to about 3 digits"
LAST_BITS_ESTIMATED = (
    "**The last bits here are estimates.** This GPU's order of adding is assumed, so outputs that "
    "are equal here may differ on the real one."
)
WHAT_DIGITS_MEAN = "3 digits: off by up to 0.1% of a typical output. The exact answer is float64's."
