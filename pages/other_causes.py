"""The other causes of a mismatch."""

from ulpscope.ui.router import scenario_page

scenario_page("other-causes")
