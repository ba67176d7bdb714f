"""Our queue beside its peers, in turns, on one PostgreSQL server."""
