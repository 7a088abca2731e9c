"""Clicks on charts, which AppTest can't make."""

import re

import pytest

from tests.browser.harness import CHART, MAIN_MARKS, settle

pytestmark = pytest.mark.browser


def mark(page, label):
    """The mark whose accessible label matches."""
    return page.locator(CHART).get_by_label(re.compile(label)).first


def test_a_trial_as_a_servers_first_click(visit, fresh_server):
    page = visit("fuzzed_conv?trials=1&first_trial=3", on=fresh_server)
    page.locator(MAIN_MARKS).first.click()
    page.get_by_role("dialog").get_by_text("Plan: ").wait_for()
    assert "&trial=3" in page.url
    page.keyboard.press("Escape")
    page.wait_for_url(lambda url: "&trial=" not in url)


def test_a_trial_of_a_run_that_was_stopped(new_tab, server):
    page = new_tab(f"{server.url}/fuzzed_conv?preset=as-reported&trials=20000&seed=21")
    page.locator(MAIN_MARKS).first.wait_for()
    page.locator(".st-key-status").get_by_role("button", name="Stop").click()
    page.get_by_text("Stopped at").wait_for()
    settle(page)
    mark(page, r"trial: \d").click(force=True)
    page.get_by_role("dialog").get_by_text("The worst gap is").wait_for()


def test_a_cell_of_the_batch_map(visit):
    page = visit("batch_size")
    mark(page, r"Batch size: 24; Input size: 8; kernel").click()
    page.wait_for_url(re.compile("batch=24&size=8&"))
    assert "size=8" in page.url
