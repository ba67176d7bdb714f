"""Runs one task inside a runner, a job or a test: its context, signals, errors and clean state."""
