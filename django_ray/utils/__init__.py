"""Helpers that use no models, settings or I/O."""
