"""The experiments behind the pages: parameters, presets and findings."""
