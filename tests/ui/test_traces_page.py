import pytest

from tests.ui.reading import words


@pytest.mark.parametrize(
    ("pair", "finding"),
    [
        ("port", "Not rounding. GELU '2.act' opens a gap"),
        ("bf16", "Reduced precision. BF16 rounding"),
        ("gradient", "Not rounding. The backward pass of LayerNorm '1.norm' opens a gap"),
    ],
)
def test_each_example_finds_what_was_planted(open_page, pair, finding):
    app = open_page("diagnose", input="traces", pair=pair)

    assert words(app, "finding")[0].startswith(finding)
    assert not app.error
    assert not app.warning
