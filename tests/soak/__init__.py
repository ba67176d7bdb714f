"""Runs tasks under a seeded schedule of faults, and checks the database against their log."""
