"""One control on each page that changes its main chart, and ways to watch that chart."""

from tests.browser.harness import CHART
from ulpscope.registry import NAMES, module_name

# Each page's path, and the key of a box that takes any whole number from 2 up.
TYPED = {
    **{module_name(name): f"{name}:seed" for name in ("home", *NAMES)},
    "reduction_order": "reduction-order:c",
    "mantissa": "mantissa:number",
}
del TYPED["training_drift"]  # another seed trains for minutes
del TYPED["language_model"]  # it has no seed
del TYPED["your_model"]  # nor has this one

# What the main chart draws, as text. It is empty until there are marks. Streamlit keeps a
# replaced chart hidden for a while.
DRAWN = f"""() => [...document.querySelectorAll('.st-key-main-chart {CHART} .role-mark')]
    .filter(marks => marks.closest('{CHART}').offsetParent)
    .map(marks => marks.innerHTML).join('')"""


def widget(page, key):
    return page.locator(f".st-key-{key.replace(':', '-')}")


def unfold(page, title):
    page.locator("summary", has_text=title).click()


def downloaded(page, label):
    with page.expect_download() as download:
        page.get_by_role("button", name=label).first.click()
    return download.value.path().read_bytes()


def box_of(page, key):
    """A control's box to type in, which may be among the folded controls."""
    if not widget(page, key).count():
        unfold(page, "More controls")
    return widget(page, key).locator("input")


def wait_for_new_chart(page, old=""):
    changed = f"old => {{ const now = ({DRAWN})(); return now !== old && now; }}"
    return page.wait_for_function(changed, arg=old, polling=50).json_value()
