"""The reduction-order lesson."""

from ulpscope.ui.router import scenario_page

scenario_page("reduction-order")
