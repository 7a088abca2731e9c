"""The page of the app, and its preset, that teaches each verdict and cause."""

from ulpscope.analysis.verdicts import Verdict

Lesson = tuple[str, str | None]

_BY_VERDICT: dict[Verdict, Lesson] = {
    "identical": ("reduction-order", None),
    "fp32-rounding": ("reduction-order", None),
    "reduced-precision": ("tf32", None),
    "not-rounding": ("other-causes", "planted-bug"),
    "non-finite": ("mantissa", None),
}
BY_CAUSE: dict[str | None, Lesson] = {
    "dropout": ("other-causes", "training-mode"),
    "training-mode": ("other-causes", "training-mode"),
    "random-numbers": ("other-causes", "seeds"),
    "tied-indices": ("other-causes", "near-tie"),
    "near-tie": ("other-causes", "near-tie"),
    "overflow": ("mantissa", "overflow"),
    "half-precision": ("mantissa", "lost-half"),
    "autocast": ("mantissa", "lost-half"),
    "rounded-logits": ("mantissa", "lost-half"),
    "amplified": ("noise-floor", "cancellation"),
    "cancellation": ("noise-floor", "cancellation"),
    "root-of-cancellation": ("noise-floor", "cancellation"),
    "constant": ("noise-floor", "lost-updates"),
}


def lesson_for(verdict: Verdict, cause: str | None, summary: str, *, is_half: bool) -> Lesson:
    """`is_half` means FP16's or BF16's rounding, which the lesson on TF32 is not about."""
    if cause in BY_CAUSE:
        return BY_CAUSE[cause]
    if "amplifie" in summary:
        return BY_CAUSE["amplified"]
    is_half &= verdict == "reduced-precision"
    return BY_CAUSE["half-precision"] if is_half else _BY_VERDICT[verdict]


def path_of(lesson: Lesson) -> str:
    page, preset = lesson
    return "/" + page.replace("-", "_") + (f"?preset={preset}" if preset else "")
