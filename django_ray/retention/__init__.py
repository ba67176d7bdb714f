"""Deleting and re-encrypting what tasks and runs have stored."""
