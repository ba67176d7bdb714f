"""Runners and their supervisors, shared by Ray Core and Ray Jobs. Nothing here imports Ray."""
