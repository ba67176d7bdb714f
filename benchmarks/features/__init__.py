"""One module a feature. Its `run()` yields (label, value, unit)."""
