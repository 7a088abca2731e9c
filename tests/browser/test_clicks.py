"""Clicks on charts, which AppTest can't make."""

import re

import pytest

from tests.browser.harness import CHART, MAIN_MARKS

pytestmark = pytest.mark.browser


def mark(page, label):
    """The mark whose accessible label matches."""
    return page.locator(CHART).get_by_label(re.compile(label)).first


def test_a_trial_and_then_one_of_its_outputs(visit):
    page = visit("fuzzed_conv?trials=1&first_trial=3")
    page.locator(MAIN_MARKS).first.click()
    page.locator(".st-key-main-chart").get_by_text("Script for this trial").wait_for()
    mark(page, r"index: 2\b").click()
    page.get_by_text("Output [0, 0, 0, 2] is a sum of").wait_for()
    assert page.get_by_label(re.compile("Click an output")).input_value() == "2"


def test_a_cell_of_the_batch_map(visit):
    page = visit("batch_size")
    # The cell's letter lies on top, and must not swallow the click.
    mark(page, r"Batch size: 24; Input size: 8; mark").click()
    page.wait_for_url(re.compile("batch=24&size=8&"))
    assert "size=8" in page.url
