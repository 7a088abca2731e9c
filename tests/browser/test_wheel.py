"""The wheel, installed away from the clone and started from an empty folder."""

import socket
import subprocess
import sys

import pytest

from tests.browser.harness import MAIN_MARKS, ROOT, serving

pytestmark = pytest.mark.browser


def test_the_installed_command_serves_the_app_on_loopback(new_tab, tmp_path):
    site, elsewhere = tmp_path / "site", tmp_path / "elsewhere"
    elsewhere.mkdir()
    install = "-m pip install --quiet --no-deps --no-build-isolation --no-index --no-compile"
    subprocess.run([sys.executable, *install.split(), "--target", site, ROOT], check=True)
    env = {"PYTHONPATH": str(site)}

    where = [sys.executable, "-c", "from ulpscope.location import APP_FOLDER as f; print(f)"]
    folder = subprocess.check_output(where, cwd=elsewhere, env=env, text=True).strip()
    assert folder == str(site / "ulpscope/_app")

    with serving([site / "bin/ulpscope"], cwd=elsewhere, env=env) as server:
        page = new_tab(f"{server.url}/mantissa")
        page.wait_for_selector(MAIN_MARKS, state="attached")
        assert page.get_by_role("link", name="Tour").is_visible()
        # Another loopback address would answer too, if it listened on all.
        with socket.socket() as probe:
            probe.settimeout(5)
            assert probe.connect_ex(("127.0.0.2", server.port)) != 0
