"""Loading the heavy libraries once, while the server starts and the browser loads the page."""

import gc
import os
import sys
import threading
from importlib import import_module

# Python starts with 5 ms. Windows counts this wait in whole milliseconds.
_SWITCH_SECONDS = 0.001 if sys.platform == "win32" else 0.0002
_LOCK = threading.Lock()
_READY = threading.Event()


def is_ready() -> bool:
    return _READY.is_set()


def begin() -> None:
    threading.Thread(target=wait, name="ulpscope-startup", daemon=True).start()


def wait() -> None:
    """One thread imports and the rest wait: two that import torch at once can deadlock."""
    with _LOCK:
        if _READY.is_set():
            return
        # PyTorch's threads would spin between operations, on cores that the server and a browser
        # on the same laptop need. On two cores that doubles the time of a run of small operations.
        os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
        # While a run computes in Python, a page waits this long for each element that it sends.
        sys.setswitchinterval(_SWITCH_SECONDS)
        # Imports make a million objects and no garbage. Frozen, no later collection visits them.
        gc.disable()
        try:
            import_module("ulpscope.ui.shell")
        finally:
            gc.freeze()
            gc.enable()
        _READY.set()
