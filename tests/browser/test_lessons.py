"""What only a browser shows of the lessons' pages."""

import pytest

from tests.browser.controls import box_of, widget
from tests.browser.harness import CHART, FAILURES, serving, settle
from tests.tiny_language_model import save_tiny_model
from ulpscope.recordings.recording import SHIPPED_PATH

pytestmark = pytest.mark.browser


def bit(page, number):
    return page.get_by_role("button", name=f"Bit {number},")


def shown_bits(page):
    return int("".join(page.locator(".ulp-bits button").all_inner_texts()), 2)


def test_a_bit_is_reached_and_flipped_by_keyboard(visit):
    page = visit("mantissa?number=1")
    bit(page, 31).wait_for()
    for _ in range(60):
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


def test_the_learning_rate_can_be_lowered_from_its_default(visit):
    page = visit("training_drift?epochs=1&width=2&depth=1&points=10")
    box_of(page, "training-drift:learning_rate").hover()
    widget(page, "training-drift:learning_rate").get_by_test_id("stNumberInputStepDown").click()
    page.wait_for_url("**learning_rate=0.009&*")


def test_the_time_limit_leaves_no_stop_button(visit):
    with serving(env={"ULPSCOPE_MAX_SECONDS": "2"}) as server:
        page = visit("training_drift?twin=one-ulp&live=true", on=server)
        page.locator(FAILURES, has_text="time limit").wait_for()
        settle(page)
        assert page.locator("[class*=st-key-stop-]").count() == 0


def test_the_prompt_box_outlasts_a_run_and_a_stop(new_tab, tmp_path):
    with serving(env={"ULPSCOPE_LANGUAGE_MODEL": save_tiny_model(tmp_path)}) as server:
        page = new_tab(f"{server.url}/language_model?live=true&prompt=Hi&tokens=64&change=cache")
        box, stop = (
            page.get_by_label("Your own prompt"),
            page.locator("[class*=st-key-stop-] button"),
        )
        stop.wait_for()
        box.fill("Typed meanwhile")
        stop.click()
        page.get_by_text("Stopped at").wait_for()
        assert box.input_value() == "Typed meanwhile"
        page.get_by_role("button", name="Run it live").click()
        page.wait_for_url("**prompt=Typed*")
        box.fill("And again")
        page.locator(".ulp-texts").wait_for(timeout=240_000)
        settle(page)
        assert box.input_value() == "And again"
