"""Judging and explaining results: compare, explain and diagnose."""
