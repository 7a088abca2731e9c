"""How far rounding can move a result."""

from ulpscope.ui.router import scenario_page

scenario_page("noise-floor")
