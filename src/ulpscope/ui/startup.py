"""Loading the heavy libraries once, while the server starts and the browser loads the page."""

import gc
import os
import threading
from importlib import import_module

_LOCK = threading.Lock()
_READY = threading.Event()


def is_ready() -> bool:
    return _READY.is_set()


def begin() -> None:
    threading.Thread(target=wait, name="ulpscope-startup", daemon=True).start()


def let_threads_sleep() -> None:
    """Call it before torch is imported."""
    # PyTorch's threads would spin between operations, on cores that the server and a browser on
    # the same laptop need. On two cores that doubles the time of a run of small operations.
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")


def wait() -> None:
    """One thread imports and the rest wait: two that import torch at once can deadlock."""
    with _LOCK:
        if _READY.is_set():
            return
        let_threads_sleep()
        import_module("ulpscope.ui.shell")
        gc.freeze()  # or else each full collection walks all of torch, which takes 0.3 s
        _READY.set()
