"""Clicks on charts, which AppTest can't make."""

import re

import pytest

from tests.browser.controls import box_of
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


def test_a_cell_of_the_batch_map(visit):
    page = visit("batch_size")
    mark(page, r"Batch size: 24; Input size: 8; kernel").click()
    page.wait_for_url(re.compile("batch=24&size=8&"))
    assert "size=8" in page.url


def test_a_bit_flips(visit):
    page = visit("mantissa?number=1")
    page.locator(MAIN_MARKS).first.click(force=True)  # a clear layer on top takes the click
    page.get_by_text("TF32 holds -1 exactly").wait_for()
    assert "number=0xbf800000" in page.url


def test_a_click_is_forgotten_with_the_number_that_it_changed(visit):
    page = visit("mantissa?number=1")
    for flipped in ("-1", "1"):
        page.locator(MAIN_MARKS).first.click(force=True)
        page.get_by_text(f"TF32 holds {flipped} exactly").wait_for()
        settle(page)
    box = box_of(page, "mantissa:number")
    box.fill("4096")
    box.press("Enter")
    page.get_by_text("TF32 holds 4096 exactly").wait_for()
    # The browser keeps the number line and swaps its data, so its axis must follow by itself.
    page.locator(f"{CHART} .role-axis-label").get_by_text("4100", exact=True).wait_for()
    settle(page)
    assert "number=4096" in page.url
