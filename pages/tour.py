"""The Tour page."""

from ulpscope.ui.router import custom_page

custom_page("tour")
