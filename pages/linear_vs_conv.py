"""Why a Linear and a 1×1 conv disagree."""

from ulpscope.ui.router import scenario_page

scenario_page("linear-vs-conv")
