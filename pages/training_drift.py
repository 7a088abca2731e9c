"""Training drift."""

from ulpscope.ui.router import scenario_page

scenario_page("training-drift")
