"""The Altair charts and the theme that pages share."""
