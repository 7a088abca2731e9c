"""One folder for each page: its experiment, charts, view and recorded figures."""
