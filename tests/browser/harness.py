"""A real server and a real Chromium, for the browser tests and the benchmarks."""

import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from urllib.request import ProxyHandler, build_opener

ROOT = Path(__file__).resolve().parents[2]
STREAMLIT_RUN = (sys.executable, "-m", "streamlit", "run")
APP = (*STREAMLIT_RUN, str(ROOT / "app.py"))
ULPSCOPE = (sys.executable, "-m", "ulpscope")

CHART = '[data-testid="stVegaLiteChart"]'
MARKS = f"{CHART} .role-mark > *"
MAIN_MARKS = f".st-key-main-chart {MARKS}"
IDLE = '[data-test-script-state="notRunning"]'
FAILURES = '[data-testid="stException"], [data-testid="stAlertContentError"]'

direct = build_opener(ProxyHandler({}))


def find_chromium():
    names = (os.environ.get("CHROMIUM", ""), "chromium", "chromium-browser", "google-chrome")
    return next(filter(None, map(shutil.which, names)), None)


@contextmanager
def chromium():
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        flags = ["--disable-gpu", "--disable-quic", "--no-proxy-server"]
        flags.append("--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1")
        browser = playwright.chromium.launch(executable_path=find_chromium(), args=flags)
        try:
            yield browser
        finally:
            browser.close()


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@dataclass(frozen=True)
class Server:
    url: str
    port: int
    pid: int


@contextmanager
def running(command, port, *, cwd=ROOT, env=None):
    """A process, from when it listens on `port` until the block ends."""
    with tempfile.TemporaryFile("w+") as log:
        process = subprocess.Popen(
            command, cwd=cwd, env=os.environ | (env or {}), stdout=log, stderr=log
        )
        try:
            deadline = time.monotonic() + 120
            while not _is_listening(port):
                if process.poll() is not None or time.monotonic() > deadline:
                    log.seek(0)
                    raise RuntimeError(f"{command[0]} did not start:\n{log.read()}")
                time.sleep(0.02)
            yield Server(f"http://127.0.0.1:{port}", port, process.pid)
        finally:
            process.terminate()
            try:
                process.wait(15)
            except subprocess.TimeoutExpired:
                process.kill()
                process.wait()


def serving(command=APP, *, cwd=ROOT, env=None):
    """The app on a free port, and on the emulated H100 even where there is a GPU."""
    port = free_port()
    options = ("--server.port", str(port), "--server.headless", "true")
    return running(
        (*command, *options), port, cwd=cwd, env={"ULPSCOPE_DEVICE": "h100"} | (env or {})
    )


def _is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def settle(page):
    """Wait until the page has a title and its script has ended."""
    page.wait_for_selector("h1")
    page.wait_for_selector(IDLE, state="attached")
