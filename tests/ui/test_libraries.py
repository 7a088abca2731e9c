"""The parts of Altair, Starlette and Streamlit that the pages use, and that are not promised."""

import asyncio
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pandas as pd
import pytest

from ulpscope.errors import InputError

streamlit = pytest.importorskip("streamlit")

import altair as alt  # noqa: E402
from starlette import formparsers  # noqa: E402
from starlette.datastructures import Headers  # noqa: E402

from ulpscope.ui import server, uploads  # noqa: E402
from ulpscope.ui.charts.plot import Plot, nominal, quantitative  # noqa: E402


def test_a_plot_encodes_as_altairs_own_chart_does():
    table = pd.DataFrame({"a": [1.0], "b": [2.0], "c": ["x"]})
    channels = {
        "x": quantitative("a", scale={"type": "log"}),
        "x2": "b",
        "y": alt.datum(0),
        "color": alt.value("red"),
        "strokeDash": nominal("c"),
        "tooltip": ["a:Q", "c"],
    }
    ours, theirs = (kind(table).mark_rule().encode(**channels) for kind in (Plot, alt.Chart))
    assert ours.to_dict() == theirs.to_dict()


def test_a_large_upload_stays_off_the_disk():
    async def body():
        yield b'--cut\r\nContent-Disposition: form-data; name="a"; filename="a.npy"\r\n\r\n'
        yield bytes(5_000_000) + b"\r\n--cut--\r\n"

    uploads.keep_in_memory()
    headers = Headers({"content-type": "multipart/form-data; boundary=cut"})
    with ThreadPoolExecutor(1) as apart:  # Playwright may be running a loop in this thread
        form = apart.submit(
            asyncio.run, formparsers.MultiPartParser(headers, body()).parse()
        ).result()
    with form["a"].file as spooled:
        assert spooled.name is None, "Starlette no longer reads MultiPartParser.spool_max_size"


@pytest.mark.parametrize("options", [["--server.port", "many"], ["stray"]])
def test_streamlits_own_parser_reads_the_options(options):
    with pytest.raises(InputError, match=options[-1]):
        server.serve(Path(__file__), options)


def test_streamlit_still_has_every_element_that_the_style_sheets_name():
    sheets = "".join(path.read_text("utf-8") for path in Path(server.__file__).parent.glob("*.css"))
    missing = set(re.findall(r'data-testid="(\w+)"', sheets))
    assert missing
    for script in Path(streamlit.__file__).parent.glob("static/**/*.js"):
        missing -= set(re.findall(r"\bst[A-Z]\w+", script.read_text("utf-8")))
    assert not missing, "Streamlit has renamed these, so their rules no longer apply"
