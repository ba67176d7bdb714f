"""PgBouncer in transaction mode, in front of the test database."""

import shutil
import signal

import pytest
from django.db import connection

from tests.support import postgres
from tests.support.processes import Process, build_database_url


class PgBouncer:
    """A PgBouncer process on loopback. Skips the test if the program is not installed."""

    def __init__(self):
        if not (program := shutil.which("pgbouncer") or shutil.which("/usr/sbin/pgbouncer")):
            pytest.skip("Install pgbouncer to run this test.")
        database, port = connection.settings_dict, postgres.find_free_port()
        self._directory = postgres.create_temp_directory()
        keys = [key for key in ("HOST", "PORT", "USER", "PASSWORD") if database[key]]
        target = " ".join(f"{key.lower()}={database[key]}" for key in keys)
        (self._directory / "ini").write_text(
            f"[databases]\n{database['NAME']} = {target}\n[pgbouncer]\nlisten_addr = 127.0.0.1\n"
            f"listen_port = {port}\nunix_socket_dir =\nauth_type = any\npool_mode = transaction\n"
            "default_pool_size = 3\nserver_round_robin = 1\nserver_login_retry = 0.2\n"
        )
        as_user = ["-u", "nobody"] if postgres.get_unprivileged_options() else []
        self._process = Process([program, *as_user, self._directory / "ini"], {})
        self._process.wait_for_output("process up")
        self.url = build_database_url(port, host="127.0.0.1")

    def pause(self):
        """Make statements hang, while clients stay connected."""
        self._process.send(signal.SIGUSR1)

    def resume(self):
        self._process.send(signal.SIGUSR2)

    def close(self):
        self._process.kill()
        shutil.rmtree(self._directory)
