"""Real and emulated devices."""
