"""One layer on the GPU."""

from ulpscope.ui.router import scenario_page

scenario_page("layer-placement")
