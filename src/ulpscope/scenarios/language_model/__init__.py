"""A language model's greedy text changes with the batch, when a close call flips."""

from ulpscope.lab import (
    Data,
    Device,
    Fix,
    InputError,
    Operation,
    Preset,
    Result,
    Scenario,
    Source,
    Steps,
    Story,
    metric,
)
from ulpscope.scenarios.language_model import weights
from ulpscope.scenarios.language_model.findings import as_partial_result, as_result
from ulpscope.scenarios.language_model.live import compare_live
from ulpscope.scenarios.language_model.params import (
    DTYPE_LABELS,
    TILE_ROWS,
    Params,
    run_labels,
    two_runs,
)
from ulpscope.scenarios.language_model.stored import stored_comparison
from ulpscope.service.settings import DEFAULT_LANGUAGE_MODEL, read_settings
from ulpscope.text import counted

_FIX_LINE = f"with ulpscope.batch_invariant(tile_rows={TILE_ROWS}):"
_ESTIMATED = (
    "Some operations in the run shown follow an assumed plan, so on a real {} the words, and "
    "whether they part, may differ."
)


def experiment(params: Params, device: Device) -> Steps[Result]:
    if params.live:
        found = yield from compare_live(params, device, lambda x: as_partial_result(x, params))
        note = f"This is a live run of {found.model}."
    elif stored := stored_comparison(params):
        found = stored
        note = f"This is a stored run of {stored.model}. A live one may write other words."
        if params.stored == "h100" and found.provenance.source is Source.RECORDED:
            note += " The emulated H100 has no stored run in this dtype, so this one is a CPU's."
    else:
        raise _not_stored()
    if found.provenance.source is Source.ESTIMATED:
        note += f" {_ESTIMATED.format(found.provenance.device_name)}"
    return as_result(found, params, (note,))


def _check(params: Params) -> None:
    if params.live:
        weights.model_source()
    elif stored_comparison(params) is None:
        raise _not_stored()


def _not_stored() -> InputError:
    # A link can't start the download, so live=true is no remedy on the page.
    remedy = (
        "use “Your own prompt” on the page, or live=true in a command, to run the model, which is "
        "downloaded if need be"
    )
    if read_settings().language_model == DEFAULT_LANGUAGE_MODEL:
        remedy += f" ({weights.DEFAULT_MEGABYTES} MB)"
    obstacle = weights.why_not_live()
    ending = f", and {obstacle}" if obstacle else f"; {remedy}"
    return InputError(f"no stored run has this prompt and these sizes{ending}")


def _check_on_a_page(params: Params) -> None:
    """Only the button that states the size may start a download. A link may not."""
    if params.live and weights.local_folder(weights.model_source()) is None:
        raise InputError("the model has not been downloaded yet, which the page's button does")


def _story(params: Params) -> Story:
    first, second = two_runs(params)
    given = "the prompt"
    if second.batch > 1:
        padding = f"{counted(second.padding, 'pad')}, then " if second.padding else ""
        given = f"{padding}the prompt; and {counted(second.batch - 1, 'more prompt')}"
    rows: list[list[Data | Operation]] = [
        [
            Data(label, what),
            Operation(f"The model, in {DTYPE_LABELS[run.dtype]}", marked=True),
            Data("Scores", "one for each token"),
            Operation("Take the highest"),
            Data("Next token"),
        ]
        for run, label, what in zip(
            (first, second), run_labels(params), ("the prompt", given), strict=True
        )
    ]
    return Story(
        "With sampling off, a model always writes its top-scoring *token* (a word, or part of "
        "one). Yet the same prompt can get another text in a batch.",
        rows,
        "The dashed step can round differently.",
    )


def _texts_differ(result: Result) -> bool:
    return result.metrics["first_differing_token"] is not None


def _logits_differ(result: Result) -> bool:
    return metric(result, "differing_logits") > 0


SCENARIO = Scenario(
    name="language-model",
    question="Why does my model say something else in a batch?",
    params_type=Params,
    experiment=experiment,
    presets=(
        Preset(
            "padded-batch",
            "A padded batch",
            {},
            "Sampling is off and the padding is masked, yet BF16's rounding changes the story.",
            _texts_differ,
        ),
        Preset(
            "h100",
            "The same on an H100",
            {"stored": "h100"},
            "An H100's kernels round in their own way, and happen to keep this text.",
            lambda result: not _texts_differ(result),
        ),
        Preset(
            "no-padding",
            "No padding",
            {"stored": "h100", "change": "batch"},
            "A small BF16 model can keep every bit in a batch, by luck.",
            lambda result: not _logits_differ(result),
        ),
        Preset(
            "float32",
            "In float32",
            {"dtype": "fp32"},
            "In float32 the logits still differ, but by so little that a flip is rare.",
            lambda result: _logits_differ(result) and not _texts_differ(result),
        ),
        Preset(
            "no-cache",
            "Redoing earlier tokens",
            {"change": "cache"},
            "Reusing earlier tokens' work, or doing it again, is the same maths with other bits.",
            _logits_differ,
        ),
        Preset(
            "eager",
            "Another routine",
            {"stored": "h100", "change": "attention"},
            "Attention in one kernel, or in several steps, rounds in different places.",
            _logits_differ,
        ),
        Preset(
            "other-dtype",
            "BF16 against float32",
            {"change": "dtype"},
            "BF16's logits are thousands of times further from float64's than float32's are.",
            lambda result: (
                metric(result, "first_rms_error") > 2000 * metric(result, "second_rms_error")
            ),
        ),
    ),
    fix=Fix(
        {"invariant": True},
        f"{_FIX_LINE}\n    output = model.generate(**inputs, do_sample=False)",
        "`ulpscope` is this app's Python package. The block multiplies `tile_rows` rows at a time, "
        "so a prompt gets the same bits in any batch. **That makes results repeat, not more "
        "accurate**, and it is slower. The servers vLLM and SGLang have their own switches: "
        "`VLLM_BATCH_INVARIANT=1` and `--enable-deterministic-inference`.",
        summary="add in a fixed order",
    ),
    story=_story,
    check=_check,
    check_steps=_check_on_a_page,
)
