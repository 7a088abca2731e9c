"""Whether a run used TF32, worded as a guess where an emulated GPU's kernel was not recorded."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from ulpscope.devices.base import Device
from ulpscope.ops.dot.tf32_guess import Guess, least_sure_guess, may_use_tf32
from ulpscope.text import percent
from ulpscope.traces.events import Trace
from ulpscope.traces.provenance import Source

HOW_TO_CHECK = "To check, run the app on a real GPU."


def probably_if(is_guessed: Any) -> str:
    """The word to put before the verb, with its space, if this or any of these is a guess."""
    return "probably " if np.any(is_guessed) else ""


@dataclass(frozen=True)
class Tf32Use:
    used: bool
    guessed: bool = False
    guess: Guess | None = None  # the least sure of the convs'; other calls have no such record

    @property
    def probably(self) -> str:
        return probably_if(self.guessed)

    @property
    def format(self) -> str:
        return "TF32" if self.used else "float32"


def tf32_use(trace: Trace, device: Device) -> Tf32Use:
    """Where TF32 is forbidden, or the GPU or the kernel has none, there is nothing to guess."""
    answers = [
        event.used_tf32 for event in trace.events if event.used_tf32 and may_use_tf32(event.call)
    ]
    if not (device.has_tf32 and any(x.provenance.source is Source.ESTIMATED for x in answers)):
        return Tf32Use(any(answer.value for answer in answers))
    return Tf32Use(any(answer.value for answer in answers), True, least_sure_guess(trace))


def guess_notes(*uses: Tf32Use) -> tuple[str, ...]:
    """What a reader should know, if any of these is a guess."""
    guesses = [use for use in uses if use.guessed]
    if not guesses:
        return ()
    convs = {use.guess.share_right for use in guesses if use.guess}
    record = "How often such guesses are right has been measured only for convs, on an H100."
    if shares := [share for share in convs if share is not None]:
        which = "the least sure of these" if len(shares) > 1 else "this"
        record = f"In tests on an H100, {percent(min(shares))} of guesses like {which} were right."
    if None in convs:
        record += " Those tests had no conv as large as the largest here."
    return (
        "This GPU was not recorded at every shape here, so whether it picks TF32 is a guess, and a "
        f"wrong guess changes the error about a thousandfold. {record} {HOW_TO_CHECK}",
    )
