"""What a comparison of two runs found. A stored run and a live one are the same thing."""

from msgspec import Struct

from ulpscope.lab import Provenance


class Step(Struct, frozen=True):
    """One token of the first run. Its rival came second, or is what the second run chose."""

    margin: float  # the token's logit less its rival's
    # The rest is None once the runs have read different text.
    gap: float | None = None  # how much smaller that margin is in the second run
    largest_gap: float | None = None  # between the runs, over all logits
    differing: int | None = None  # logits


class Bin(Struct, frozen=True, array_like=True):
    """A row of `measures.log_histogram`."""

    series: str
    kind: str
    low: float
    high: float
    count: int
    share: float


class Operation(Struct, frozen=True):
    call: str
    plan: str | None  # None if it is not known
    source: str
    kernels: tuple[str, ...] = ()


class Origin(Struct, frozen=True):
    """The first place where the prompt's values differ between the runs."""

    token: int  # counted from 1
    module: str
    is_attention: bool
    differing: int
    values: int
    largest_gap: float
    operations: tuple[tuple[Operation, ...], tuple[Operation, ...]]  # in each run


class Comparison(Struct, frozen=True):
    model: str
    provenance: Provenance
    prompt_tokens: int
    vocabulary: int
    texts: tuple[list[str], list[str]]  # token by token
    first_differing_token: int | None  # counted from 1
    steps: list[Step]
    # Against float64, while both runs have read the same text.
    errors: list[Bin] = []
    rms_errors: tuple[float, float] | None = None
    float64_choice: int | None = None  # which run, from 0, chose as float64 does where they part
    float64_parts_at: int | None = None  # the first token where it leaves the first run
    origin: Origin | None = None
    unvouched: list[str] = []
    as_chat: bool = False  # the prompt was put to the model as a chat message
    is_blank: bool = False  # the first run wrote nothing but its end marker


class Cost(Struct, frozen=True):
    """Seconds for one token of a padded batch, by dtype."""

    provenance: Provenance
    usual: dict[str, float]
    fixed: dict[str, float]
