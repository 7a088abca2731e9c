"""Why a language model's greedy text changes with the batch."""

from ulpscope.ui.router import scenario_page

scenario_page("language-model")
