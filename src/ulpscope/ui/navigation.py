"""The menu, and links between pages. A page's URL is its file's name."""

from pathlib import Path

import streamlit as st

from ulpscope.location import APP_FOLDER
from ulpscope.registry import CARDS, module_name

_OTHER_PAGES = {"tour": "Tour", "diagnose": "Diagnose", "environment": "Environment"}


def page_file(name: str) -> Path:
    return APP_FOLDER / "pages" / f"{module_name(name)}.py"


def menu() -> dict[str, list[st.Page]]:
    def pages(titles: dict[str, str]) -> list[st.Page]:
        return [st.Page(page_file(name), title=title) for name, title in titles.items()]

    home = page_file("home")
    sections: dict[str, dict[str, str]] = {}
    for name, card in CARDS.items():
        sections.setdefault(card.section, {})[name] = card.title
    return {
        "": [
            st.Page(home, title="Home", url_path="start", default=True),
            # The default page is only ever at "/", so this one answers at "/home".
            st.Page(home, title="Home", visibility="hidden"),
            *pages(_OTHER_PAGES),
        ],
        **{section: pages(titles) for section, titles in sections.items()},
    }


def link_to(name: str, label: str, preset: str | None = None) -> None:
    """A link to a scenario or another page. `label` is Markdown."""
    st.page_link(
        st.Page(page_file(name)),
        label=label,
        icon=":material/arrow_forward:",
        query_params={"preset": preset} if preset else None,
    )
