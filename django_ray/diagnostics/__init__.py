"""Chaos tests and benchmarks. Import them lazily: they declare tasks and import the worker."""
