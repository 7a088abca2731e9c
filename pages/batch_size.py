"""Why the batch size changes a sample's output."""

from ulpscope.ui.router import scenario_page

scenario_page("batch-size")
