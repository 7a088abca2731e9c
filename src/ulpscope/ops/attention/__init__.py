"""Fused attention: which backend a GPU picks, and the arithmetic of each."""
