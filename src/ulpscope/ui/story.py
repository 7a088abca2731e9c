"""The picture of what a scenario computes, in HTML that wraps on a phone."""

import html

import streamlit as st

from ulpscope.lab.story import Data, Operation, Story


def show_picture(story: Story) -> None:
    if not story.rows:
        return
    rows = "".join(f'<ol class="ulp-flow">{"".join(map(_item, row))}</ol>' for row in story.rows)
    caption = f"<figcaption>{html.escape(story.caption)}</figcaption>" if story.caption else ""
    st.html(f'<figure class="ulp-picture">{rows}{caption}</figure>')


def _item(item: Data | Operation) -> str:
    if isinstance(item, Operation):
        style, detail = "ulp-operation ulp-marked" if item.marked else "ulp-operation", item.detail
    elif isinstance(item.shape, str):
        style, detail = "ulp-data", item.shape
    else:
        style = "ulp-data ulp-stack" if len(item.shape) > 2 else "ulp-data"
        detail = " × ".join(f"{length:,}" for length in item.shape)
    label, detail = html.escape(item.label), html.escape(detail)
    return f'<li class="{style}"><b>{label}</b><span>{detail}</span></li>'
