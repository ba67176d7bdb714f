"""Optional integrations, built on the public API only."""
