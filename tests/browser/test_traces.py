import re

import pytest

from tests.browser.controls import unfold, wait_for_new_chart
from tests.browser.harness import CHART, FAILURES, ROOT, settle

expect = pytest.importorskip("playwright.sync_api").expect

from tests.browser.test_diagnose import finding, upload  # noqa: E402

pytestmark = pytest.mark.browser

A, B = ((ROOT / f"tests/data/{side}_v1.trace").read_bytes() for side in "ab")


def test_two_traces_replace_the_example_and_a_click_shows_a_layer(visit):
    page = visit("diagnose?input=traces")
    example = wait_for_new_chart(page)
    upload(page, "diagnose:trace:a", "a.trace", A)
    expect(page.get_by_text("Now add trace B")).to_be_visible()
    upload(page, "diagnose:trace:b", "b.trace", B)
    expect(finding(page)).to_contain_text("Not rounding. GELU '1' opens a gap")
    assert wait_for_new_chart(page, example)

    page.locator(CHART).get_by_label(re.compile(r"name: 2 \(backward\)")).first.click()
    expect(page.get_by_text("In the backward pass of Linear '2', the gap is")).to_be_visible()
    expect(page.locator(CHART)).to_have_count(2)
    unfold(page, "Downloads")
    with page.expect_download() as saved:
        page.get_by_test_id("stDownloadButton").get_by_text("CSV").click()
    assert "another-formula" in saved.value.path().read_text()
    assert page.locator(FAILURES).all_inner_texts() == []

    upload(page, "diagnose:trace:b", "same.trace", A)
    expect(finding(page)).to_contain_text("Identical")
    expect(page.get_by_text("In Linear '0', the gap is 0")).to_be_visible()


def test_a_saved_diff_opens_and_a_cut_trace_is_named(visit):
    page = visit("diagnose?input=traces")
    upload(page, "diagnose:trace:a", "diff.json", (ROOT / "tests/data/diff_v1.json").read_bytes())
    page.get_by_text("GELU '1' opens a gap").first.wait_for()
    settle(page)  # The example's finding stays beside the new one until the script ends.
    expect(finding(page)).to_contain_text("GELU '1' opens a gap")

    page = visit("diagnose?input=traces")
    upload(page, "diagnose:trace:a", "a.trace", A)
    upload(page, "diagnose:trace:b", "cut.trace", B[:-100])
    expect(page.locator(FAILURES)).to_contain_text("cut.trace: the trace is damaged")


def test_an_intact_file_of_another_kind_is_not_called_damaged(visit):
    page = visit("diagnose?input=report")
    for name, data in (("a.trace", A), ("r.html", b"<!doctype html>\n<html>"), ("r.md", b"Hi.\n")):
        upload(page, "diagnose:report", name, data)
        settle(page)
        expect(page.locator(FAILURES)).to_contain_text("JSON")
        expect(page.locator(FAILURES)).not_to_contain_text("damaged")
