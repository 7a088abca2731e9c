"""What the visitor chooses, and the two runs that follow from it."""

from dataclasses import dataclass, replace

from ulpscope.lab.parameters import choice, integer, switch, text

DTYPE_LABELS = {"bf16": "BF16", "fp32": "float32"}
MACHINES = {"cpu": "A CPU", "h100": "The emulated H100"}
CHANGES = {
    "padding": "Is in a padded batch",
    "batch": "Is in a batch, unpadded",
    "cache": "Recomputes earlier tokens",
    "attention": "Does attention in steps",
    "dtype": "Uses the other dtype",
}
# The other changes round in other places, which no order of adding can undo.
FIXABLE = ("padding", "batch", "cache")
TILE_ROWS = 4  # generating multiplies one row for each prompt, so a larger tile is mostly zeros


@dataclass(frozen=True)
class Params:
    change: str = choice(
        "padding",
        CHANGES,
        "The second run",
        "The first run has the prompt alone, reuses its work on earlier tokens (the KV cache), and "
        "does attention in one step.",
    )
    dtype: str = choice(
        "bf16", DTYPE_LABELS, "Dtype", "BF16 keeps two or three digits, and float32 about seven."
    )
    invariant: bool = switch(False, "Batch-invariant", "Both runs are inside batch_invariant().")
    prompt: str = text("Once upon a time there was a", "Your own prompt", "Plain text.", 200)
    tokens: int = integer(16, 1, 64, "Tokens to write", "The model may stop sooner.")
    batch: int = integer(4, 2, 8, "Prompts in the batch", "Yours is the first.")
    padding: int = integer(6, 1, 32, "Padding", "How many tokens longer the other prompts are.")
    stored: str = choice(
        "cpu", MACHINES, "Stored run from", "A live run uses the device at the top of the page."
    )
    live: bool = switch(False, "Run live", "Run the model now, in place of a stored run.")


@dataclass(frozen=True)
class Run:
    """One way to continue a prompt."""

    prompt: str
    tokens: int
    dtype: str
    invariant: bool
    batch: int = 1
    padding: int = 0
    has_cache: bool = True
    attention: str = "sdpa"


def is_fixed(params: Params) -> bool:
    return params.invariant and params.change in FIXABLE


def two_runs(params: Params) -> tuple[Run, Run]:
    first = Run(params.prompt, params.tokens, params.dtype, is_fixed(params))
    seconds = {
        "padding": replace(first, batch=params.batch, padding=params.padding),
        "batch": replace(first, batch=params.batch),
        "cache": replace(first, has_cache=False),
        "attention": replace(first, attention="eager"),
        "dtype": replace(first, dtype="fp32" if params.dtype == "bf16" else "bf16"),
    }
    return first, seconds[params.change]


def run_names(params: Params) -> tuple[str, str]:
    """Each reads well in "the model writes this ...", and with a capital as a label."""
    first, second = (f"in {DTYPE_LABELS[run.dtype]}" for run in two_runs(params))
    return {
        "padding": ("alone", "in a padded batch"),
        "batch": ("alone", f"in a batch of {params.batch}"),
        "cache": ("with the KV cache", "without the cache"),
        "attention": ("with one-step attention", "with three-step attention"),
        "dtype": (first, second),
    }[params.change]


def run_labels(params: Params) -> list[str]:
    return [name[0].upper() + name[1:] for name in run_names(params)]
