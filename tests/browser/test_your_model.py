"""A team's file of models, on a real server."""

import pytest

from tests.browser.controls import wait_for_new_chart, widget
from tests.browser.harness import CHART, FAILURES, ROOT, ULPSCOPE, serving, settle

expect = pytest.importorskip("playwright.sync_api").expect
pytestmark = pytest.mark.browser


@pytest.fixture(scope="module")
def server(browser):
    with serving((*ULPSCOPE, "app", "--models", str(ROOT / "tests/data/team.py"))) as started:
        yield started


def pick(page, key, option):
    widget(page, key).get_by_role("combobox").click()
    page.get_by_role("option", name=option, exact=True).click()


def test_a_setting_and_a_layer_outlive_a_reload(visit):
    page = visit("your_model")
    expect(page.locator(".st-key-problem")).to_have_text(
        "Our *classifier*, <b>on</b> [random](https:\u2060//example.com) images."
    )
    expect(page.locator(".st-key-problem a, .st-key-problem b")).to_have_count(0)
    before = wait_for_new_chart(page)
    pick(page, "your-model:batch", "16")
    wait_for_new_chart(page, before)
    expect(page.get_by_text("This rests on 16 samples")).to_be_visible()
    settle(page)

    chart = page.locator(f"{CHART}:visible").nth(1)
    chart.locator('[aria-label="5"]').click(force=True)
    expect(page.get_by_text("The call: linear")).to_be_visible()
    expect(page.locator(".ulp-follow > section")).to_have_count(4)
    settle(page)
    said = page.locator(".ulp-finding, .ulp-plain").all_inner_texts()
    page.reload()
    expect(page.locator(".ulp-finding, .ulp-plain")).to_have_text(said)
    assert {"model=classifier", "batch=16", "layer=5"} <= set(page.url.partition("?")[2].split("&"))
    expect(page.locator(FAILURES)).to_have_count(0)


def test_a_broken_model_troubles_neither_the_next_model_nor_another_visitor(visit):
    other = visit("your_model?model=classifier&batch=2")
    said = other.locator(".ulp-finding").inner_text()
    page = visit("your_model?model=classifier&batch=16")
    pick(page, "your-model:model", "broken")
    expect(page.locator(FAILURES)).to_contain_text("of team.py): ValueError: no <b>weights</b>")
    pick(page, "your-model:model", "function")
    expect(page.get_by_text("All 512 outputs of function")).to_be_visible()
    expect(page.get_by_test_id("stAlertContentWarning")).to_have_count(0)
    pick(page, "your-model:model", "in_training")
    expect(page.locator(".ulp-finding")).to_contain_text("A check failed. In training mode")

    other.get_by_text("Apply the fix").click()
    expect(other.locator(".ulp-finding")).to_contain_text("No layer ran in TF32")
    other.get_by_text("Apply the fix").click()
    expect(other.locator(".ulp-finding")).to_have_text(said)
    expect(other.locator(FAILURES)).to_have_count(0)
