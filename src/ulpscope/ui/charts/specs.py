"""Charts as Vega-Lite specifications, and as pictures."""

import threading
from importlib.util import find_spec
from typing import Any, Literal

import altair as alt
import pandas as pd

from ulpscope.ui.charts.theme import USUAL_TYPE_SIZE, Chart

Spec = dict[str, Any]

CAN_RENDER = find_spec("vl_convert") is not None
_PICTURE_WIDTH = 800
_ALTAIR = threading.Lock()  # its data transformer and theme are global


def _set_aside(data: Any, datasets: dict[str, pd.DataFrame]) -> Any:
    if not isinstance(data, pd.DataFrame):
        return alt.to_values(data)
    known = (name for name, each in datasets.items() if each is data)
    name = next(known, f"table-{len(datasets)}")
    datasets[name] = data
    return {"name": name}


alt.data_transformers.register("set_aside", _set_aside)


def to_spec(chart: Chart | Spec) -> Spec:
    """The specification, with its tables left as DataFrames under "datasets".

    It is not validated: that takes longer than most experiments, and the tests do it.
    """
    if isinstance(chart, dict):
        return chart
    datasets: dict[str, pd.DataFrame] = {}
    with (
        _ALTAIR,
        alt.theme.enable("none"),
        alt.data_transformers.enable("set_aside", datasets=datasets),
    ):
        spec = chart.to_dict(validate=False)
    return {**spec, "datasets": {**spec.get("datasets", {}), **datasets}}


def with_type_size(spec: Spec, pixels: int) -> Spec:
    """A phone has no room for type above the usual size."""

    def size(more: int = 0) -> Any:
        if pixels <= USUAL_TYPE_SIZE:
            return pixels + more
        return {"expr": f"windowSize()[0] < 640 ? {USUAL_TYPE_SIZE + more} : {pixels + more}"}

    sizes = {"labelFontSize": size(), "titleFontSize": size()}
    title = spec.get("title")
    is_footnote = isinstance(title, dict) and title.get("orient") == "bottom"
    wanted = {
        "axis": sizes,
        "legend": sizes,
        "header": sizes,
        "text": {"fontSize": size(), "tooltip": None},
        "title": {"fontSize": size(-1 if is_footnote else 1), "subtitleFontSize": size(-1)},
    }
    own = spec.get("config", {})
    config = {**own, **{part: {**each, **own.get(part, {})} for part, each in wanted.items()}}
    return {**spec, "config": config}


def stamped(spec: Spec, source: str) -> Spec:
    """With a last line that says where the figures came from, since a picture travels alone."""
    title = spec.get("title") or {"text": [], "orient": "bottom", "anchor": "start"}
    title = title if isinstance(title, dict) else {"text": title}
    part = "text" if title.get("orient") == "bottom" else "subtitle"
    lines = title.get(part, [])
    lines = [*([lines] if isinstance(lines, str) else lines), f"ulpscope · {source}"]
    weight = {"fontWeight": "normal"} if part == "text" else {}
    return {**spec, "title": {**title, **weight, part: lines}}


def render(spec: Spec, kind: Literal["svg", "png"]) -> bytes:
    """A picture on a white ground."""
    import vl_convert

    datasets = {
        name: alt.to_values(data)["values"] if isinstance(data, pd.DataFrame) else data
        for name, data in spec["datasets"].items()
    }
    picture = {**spec, "datasets": datasets, "background": "white"}
    if "mark" in spec or "layer" in spec:
        picture["width"] = _PICTURE_WIDTH
    if kind == "svg":
        return vl_convert.vegalite_to_svg(picture, allowed_base_urls=[]).encode()
    return vl_convert.vegalite_to_png(picture, scale=2, allowed_base_urls=[])
