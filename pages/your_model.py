"""The team's own models, on the CPU and on the GPU."""

from ulpscope.ui.router import scenario_page

scenario_page("your-model")
