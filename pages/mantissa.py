"""The mantissa lesson."""

from ulpscope.ui.router import scenario_page

scenario_page("mantissa")
