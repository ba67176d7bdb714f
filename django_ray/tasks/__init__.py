"""What application code declares and calls: options, the registry, enqueuing and results."""
