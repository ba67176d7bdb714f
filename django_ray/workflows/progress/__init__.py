"""Stored progress snapshots of each attempt of a run.

The lock order is task, run, manifest, page.
"""
