import io

import numpy as np
import pytest
import torch

from tests.analysis.explain.captured import CASES, arguments_of
from tests.browser.controls import wait_for_new_chart, widget
from tests.browser.harness import FAILURES, ROOT, settle

expect = pytest.importorskip("playwright.sync_api").expect
pytestmark = pytest.mark.browser

PAIRS = np.load(ROOT / "tests/data/pairs.npz")
MARKUP = "**a** <b>b</b> [c](d)"


def upload(page, key, name, data):
    file = {"name": name, "mimeType": "application/octet-stream", "buffer": data}
    with page.expect_response("**/upload_file/**"):
        widget(page, key).locator("input[type=file]").set_input_files(file)
    settle(page)


def saved(value, save=lambda file, value: torch.save(value, file)):
    file = io.BytesIO()
    save(file, value)
    return file.getvalue()


def finding(page):
    return page.locator(".ulp-finding")


def test_two_files_with_a_choice_of_key(visit):
    page = visit("diagnose?input=files")
    a, b = (PAIRS[f"conv_tf32/{side}"] for side in "ab")
    upload(page, "diagnose:file:a", "a.npy", saved(a, np.save))
    upload(
        page, "diagnose:file:b", "b.pt", saved({"same": torch.tensor(a), MARKUP: torch.tensor(b)})
    )
    expect(finding(page)).to_contain_text("Identical.")

    page.get_by_label("Which tensor?").click()
    page.get_by_role("option", name=MARKUP).click()
    expect(finding(page)).to_contain_text("Reduced precision.")
    assert wait_for_new_chart(page)
    expect(page.get_by_text("torch.testing.assert_close(")).to_be_visible()
    page.get_by_role("link", name="Learn more").click()
    page.wait_for_url("**/tf32*")


def test_tensors_pair_by_name_and_uploads_outlive_their_boxes(visit):
    page = visit("diagnose?input=files")
    a, b = (torch.tensor(PAIRS[f"conv_tf32/{side}"]) for side in "ab")
    first = saved({"cpu": a, "gpu": b})
    upload(page, "diagnose:file:a", "a.pt", first)
    upload(page, "diagnose:file:b", "again.pt", first)
    expect(finding(page)).to_contain_text("Reduced precision.")  # its two tensors, not one twice
    upload(page, "diagnose:file:b", "b.pt", saved({"gpu": b.flip(-1), "cpu": a}))
    expect(finding(page)).to_contain_text("That is 'gpu', the worst of 2 tensors.")

    page.get_by_text("Find a layer's plan").click()
    page.get_by_text("The layer's output").wait_for()
    page.get_by_text("Upload two files").click()
    expect(page.get_by_text("Still using b.pt")).to_be_visible()
    page.get_by_text("Present", exact=True).click()
    page.wait_for_url("**present=1*")
    expect(finding(page)).to_contain_text("the worst of 2 tensors")
    widget(page, "remove:file:b").get_by_role("button").click()
    expect(finding(page)).to_have_count(0)


def test_a_cut_file_is_named_as_plain_text(visit):
    page = visit("diagnose?input=files")
    upload(page, "diagnose:file:a", "**a** [b](c).pt", saved(torch.ones(9))[:200])
    expect(page.locator(FAILURES)).to_contain_text("**a** [b](c).pt")
    expect(page.locator(FAILURES)).to_contain_text("damaged or cut short")


def test_a_layers_tensors_give_its_plan(visit):
    page, layer = visit("diagnose?input=plan"), arguments_of(CASES[0])
    for name in ("output", "input", "weight"):
        upload(page, f"diagnose:file:{name}", f"{name}.pt", saved(layer[name]))
    expect(page.get_by_text("reproduced bit for bit: inputs rounded to TF32")).to_be_visible()


def test_two_printouts(visit):
    page = visit("diagnose?input=paste")
    a, b = (torch.tensor(PAIRS[f"conv_tf32/{side}"]).flatten()[:60].view(6, 10) for side in "ab")
    for slot, text in (("a", str(a)), ("b", str(b)[:-1] + ", device='cuda:0')")):
        box = widget(page, f"diagnose:text:{slot}").locator("textarea")
        box.fill(text)
        box.blur()
    expect(finding(page)).to_contain_text("Reduced precision.")
    expect(page.get_by_text("The printed digits hide gaps")).to_be_visible()
    assert wait_for_new_chart(page)


def test_a_report_replaces_the_example(visit):
    page = visit("diagnose?input=report")
    example = wait_for_new_chart(page)
    upload(page, "diagnose:report", "r.json", (ROOT / "tests/data/report_v1.json").read_bytes())
    expect(finding(page)).to_contain_text("LSTM 'lstm' adds an error")
    expect(page.get_by_text("recorded: NVIDIA H100").first).to_be_visible()
    assert wait_for_new_chart(page, example)
    assert page.locator(FAILURES).all_inner_texts() == []
