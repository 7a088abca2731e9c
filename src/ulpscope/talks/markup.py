"""The few kinds of Streamlit element that a slide holds, as HTML for the pages' style sheets."""

import html
import json
import re
from collections.abc import Mapping
from typing import Any

import pyarrow
from markdown_it import MarkdownIt
from streamlit.testing.v1 import AppTest

from ulpscope.errors import InputError

_MARKDOWN = MarkdownIt("zero").enable(["escape", "emphasis", "backticks"])
_BADGE = re.compile(r":(\w+)-badge\[:material/\w+: (.*)\]")
_KEY = re.compile(r"^\$\$ID-\w+-")  # what Streamlit puts before an element's key
# A chart's key may end on what a click does, which is nothing in a file.
_CLICK = re.compile(r'(class="ulp-key">[^<]*?)Click [^<]*')


class Writer:
    def __init__(self) -> None:
        self.pieces: dict[str, int] = {}  # charts, tables and scripts, each stored once as JSON
        self.meanings: dict[str, None] = {}  # of the labels that say where figures came from

    def page(self, app: AppTest, links: Mapping[str, str], controls: str) -> str:
        """`links` gives each button's address by its key. `controls` replaces the key controls."""
        self._links, self._controls = links, controls
        return self._node(app.main)

    def _node(self, node: Any) -> str:
        key = _KEY.sub("", getattr(node.proto, "id", "") or "")
        named = f"st-key-{html.escape(key)}"
        if not hasattr(node, "children"):
            inside = self._element(node.type, node.proto, key)
            attributes = f'data-testid="stElementContainer" class="{named}"'
        elif key == "key-controls":
            fix = [x for x in node.children.values() if getattr(x.proto, "id", "").endswith("-fix")]
            inside = self._controls + "".join(map(self._node, fix))
            attributes = f'class="down {named}"'
        else:
            inside = "".join(map(self._node, node.children.values()))
            flex = getattr(node.proto, "flex_container", None)
            is_row = flex and flex.direction == flex.HORIZONTAL
            attributes = f'class="{"across" if is_row else "down"} {named}"'
        if node.type == "column":
            return f'<div class="column" style="flex: {node.weight:.3f}">{inside}</div>'
        return f"<div {attributes}>{inside}</div>" if inside else ""

    def _element(self, kind: str, proto: Any, key: str) -> str:
        match kind:
            case "html":
                return _CLICK.sub(r"\1", proto.body)
            case "title":
                return f"<h1>{_inline(proto.body)}</h1>"
            case "markdown" if badge := _BADGE.fullmatch(proto.body):
                self.meanings[as_text(f"{badge[2]}. {proto.help}")] = None
                return f'<span class="badge" style="--hue: {badge[1]}">{_inline(badge[2])}</span>'
            case "markdown" | "caption" | "warning" | "info":
                return f'<p class="{kind}">{_inline(proto.body)}</p>'
            case "code":
                return f'<code class="ulp-code">{html.escape(proto.code_text)}</code>'
            case "vega_lite_chart":
                tables = {}
                for each in proto.datasets:
                    columns = pyarrow.ipc.open_stream(each.data.data).read_all().to_pydict()
                    tables[each.name] = self._piece(columns)
                chart = json.dumps([self._piece(json.loads(proto.spec)), tables])
                return f'<div data-chart="{html.escape(chart)}"></div>'
            case "bidi_component":
                parts = [proto.css_content, proto.js_content, json.loads(proto.json)]
                inert = "" if key == "follow" else "inert"  # the others need a server to answer
                mounted = f'data-component="{[*map(self._piece, parts)]}" {inert}'
                return f"<div {mounted}>{proto.html_content}</div>"
            case "button" | "toggle":
                state = f"aria-disabled={json.dumps(proto.disabled)}"
                if kind == "toggle":
                    state = f"role=switch aria-checked={json.dumps(proto.default)}"
                return f'<a href="{self._links[key]}" {state}>{_inline(proto.label)}</a>'
            case "empty" | "page_link":
                return ""
        raise InputError(f"a slide holds an element that can't be exported: {kind}")

    def _piece(self, value: object) -> int:
        return self.pieces.setdefault(json.dumps(value, separators=(",", ":")), len(self.pieces))


def _inline(markdown: str) -> str:
    return str(_MARKDOWN.renderInline(markdown))


def as_text(markdown: str) -> str:
    return html.unescape(_inline(markdown))
