"""Where claimed tasks run: in this process, on Ray Core, or as Ray Jobs."""
