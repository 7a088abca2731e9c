"""Real and emulated devices, their flags, kernel tracing and recordings."""
