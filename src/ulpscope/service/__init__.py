"""Sharing one machine among visitors: the worker, its cache and the settings."""
