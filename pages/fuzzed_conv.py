"""Why random convs fail a CPU-against-GPU test."""

from ulpscope.ui.router import scenario_page

scenario_page("fuzzed-conv")
