"""The Diagnose page."""

from ulpscope.ui.router import custom_page

custom_page("diagnose")
