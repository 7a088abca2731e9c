"""A talk: its file, its slides, and the one HTML file that it is exported to."""
