"""Each queue behind one interface, which `python -m benchmarks.peers` drives.

A module has `install()`, `serve()` unless the queue brings its own command, and `connect()`,
which gives `send(body, number)` and `send_many(body, numbers)`.
"""
