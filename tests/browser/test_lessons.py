"""What only a browser shows of the lessons' pages."""

import pytest

from tests.browser.controls import box_of
from tests.browser.harness import CHART, settle
from ulpscope.recordings.recording import SHIPPED_PATH

pytestmark = pytest.mark.browser


def bit(page, number):
    return page.get_by_role("button", name=f"Bit {number},")


def shown_bits(page):
    return int("".join(page.locator(".ulp-bits button").all_inner_texts()), 2)


def test_a_bit_is_reached_and_flipped_by_keyboard(visit):
    page = visit("mantissa?number=1")
    bit(page, 31).wait_for()
    page.get_by_text("One tensor-core step").first.focus()
    for _ in range(8):
        page.keyboard.press("Tab")
        if bit(page, 31).evaluate("button => button === document.activeElement"):
            break
    for flipped in ("-1", "1"):  # the bit keeps the focus
        page.keyboard.press("Space")
        page.get_by_text(f"TF32 holds {flipped} exactly").wait_for()
        settle(page)


def test_quick_clicks_all_count_and_typing_still_sets_the_bits(visit):
    page = visit("mantissa?number=1")
    for number in (22, 21, 0, 0, 20, 19):
        bit(page, number).dispatch_event("click")
    page.get_by_text("TF32 holds 1.9375 exactly").wait_for()
    settle(page)
    assert "number=0x3ff80000" in page.url
    assert shown_bits(page) == 0x3FF80000
    box = box_of(page, "mantissa:number")
    box.fill("4096")
    box.press("Enter")
    page.locator(CHART).get_by_text("4,100", exact=True).wait_for()
    page.locator('[aria-label^="Bit 30,"][aria-pressed=true]').wait_for()
    assert shown_bits(page) == 0x45800000


def test_the_longest_step_fits_the_screen(visit):
    page = visit("mantissa?topic=step&format=e4m3")
    page.locator(CHART).get_by_text("+ 24 more products").wait_for()
    box = page.locator(CHART).first.bounding_box()
    assert box["y"] + box["height"] <= page.viewport_size["height"]


def test_a_wrong_file_leaves_the_loaded_recording_in_use(visit):
    page = visit("environment")
    upload = page.locator("input[type=file]")
    upload.set_input_files(SHIPPED_PATH)
    page.wait_for_url("**device=recording*")
    settle(page)
    upload.set_input_files({"name": "cut.json", "mimeType": "application/json", "buffer": b"{"})
    page.get_by_text("is still loaded").wait_for()
    settle(page)
    assert "device=recording" in page.url
    page.get_by_role("button", name="Forget the recording").click()
    page.wait_for_url("**device=h100*")
