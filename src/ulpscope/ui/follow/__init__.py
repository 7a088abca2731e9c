"""The "Follow one number" part of a page."""
