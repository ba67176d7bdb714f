"""A pytest plugin that gives each pytest process its own PostgreSQL server, which tests may stop.

The server starts at import, because pytest-django loads the settings before any hook of ours runs.
"""

import os
from contextlib import ExitStack

from tests.support import postgres

_cleanup = ExitStack()
_server, os.environ["DATABASE_URL"] = _cleanup.enter_context(
    postgres.run_temporary_server(fsync="off")
)
os.environ["TEST_POSTGRES"] = str(_server.directory)


def pytest_unconfigure():
    _cleanup.close()
