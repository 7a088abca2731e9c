"""What TF32 costs, and what it buys."""

from ulpscope.ui.router import scenario_page

scenario_page("tf32")
