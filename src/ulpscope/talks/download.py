"""The Tour page's download. It runs `ulpscope export`, since AppTest takes over a whole process."""

import shutil
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

from ulpscope.errors import InputError
from ulpscope.steps import Progress, Steps
from ulpscope.talks.slides import Talk
from ulpscope.ui import drawing, parts, toolbar
from ulpscope.ui.page import Frame

_ONE_AT_A_TIME = threading.Lock()  # since each export loads torch, and the models
_GLANCE_SECONDS = 0.02
_YIELDING = ["nice"] if shutil.which("nice") else []  # so that visitors get the CPU first


def offer_download(talk: Talk, frame: Frame) -> None:
    if fold := parts.fold("Download this talk as one HTML file"):
        with fold:
            frame.text(f"It needs no network, Python or server. {talk.caution}")
            if frame.device is toolbar.own_recording():
                frame.text("For your own recording, run ulpscope export with --recording FILE.")
            elif file := frame.compute(talk, lambda: _export(frame.device.key), "Exporting"):
                drawing.download("talk.html", file, "talk.html")


def _export(device: str) -> Steps[bytes]:
    """As a job of the worker's, it can be stopped, and all visitors share it and its file."""
    while not _ONE_AT_A_TIME.acquire(timeout=_GLANCE_SECONDS):
        yield Progress(0, "Waiting for another export")
    try:
        with tempfile.TemporaryDirectory() as folder, open(Path(folder, "log"), "w") as log:
            file = Path(folder, "talk.html")
            command = [sys.executable, "-m", "ulpscope", "export", "--device", device, str(file)]
            with subprocess.Popen([*_YIELDING, *command], stderr=log) as process:
                try:
                    while process.poll() is None:
                        share, _, label = _last_line(log.name).partition("% ")
                        yield Progress(int(share) / 100 if share.isdecimal() else 0, label)
                        time.sleep(_GLANCE_SECONDS)
                finally:
                    process.kill()
            if process.returncode:
                raise InputError(f"The export failed. {_last_line(log.name)}")
            return file.read_bytes()
    finally:
        _ONE_AT_A_TIME.release()


def _last_line(file: str) -> str:
    return Path(file).read_text(errors="replace").strip().rpartition("\n")[2].strip()
