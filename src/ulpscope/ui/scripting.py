"""Running one of the project's own scripts in the browser."""

from pathlib import Path

import streamlit as st


def run_in_browser(script: Path) -> None:
    """It may be run again on each page, so it must check whether it has been."""
    with st.container(key=f"unseen-{script.stem}"):
        st.html(f"<script>{script.read_text('utf-8')}</script>", unsafe_allow_javascript=True)
