"""Work on a visitor's own files. It sets no torch flag, so it need not hold up the worker."""

import threading
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import streamlit as st

from ulpscope.errors import InputError
from ulpscope.service.faults import retell
from ulpscope.service.memory import hand_back_spare
from ulpscope.ui import plain

T = TypeVar("T")

# One such job runs at a time, however many visitors there are, which bounds their memory.
_TURN = threading.Lock()
_ANSWERS = "answers-aside"


def compute(slot: str, key: Hashable, work: Callable[[], T], label: str) -> T | None:
    """Only this visitor keeps the answer, one for each slot. A failure shows, and gives None."""
    answers: dict[str, tuple[Hashable, Any]] = st.session_state.setdefault(_ANSWERS, {})
    with st.empty():
        if slot not in answers or answers[slot][0] != key:
            answers.pop(slot, None)
            with st.spinner(plain.escape(label)), _TURN:
                answers[slot] = key, _outcome(work)
                hand_back_spare()
        answer: T | InputError = answers[slot][1]
        if isinstance(answer, InputError):
            plain.error(str(answer))
            return None
    return answer


def forget(slot: str) -> None:
    st.session_state.get(_ANSWERS, {}).pop(slot, None)


def _outcome(work: Callable[[], T]) -> T | InputError:
    try:
        return work()
    except Exception as error:
        return retell(error)
