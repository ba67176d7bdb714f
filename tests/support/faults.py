"""Faults of the test database: refused logins, and a failover to a replica that lags."""

import shutil

from django.db import connection

from tests.support import postgres
from tests.support.processes import build_database_url


def execute_sql(sql):
    """Execute `sql` on the default connection."""
    with connection.cursor() as cursor:
        cursor.execute(sql)


class DatabaseRole:
    """A database role for one worker, whose logins can be refused."""

    def __init__(self, name):
        self.name, self.url = name, build_database_url(user=name)
        execute_sql(f"DROP ROLE IF EXISTS {name}; CREATE ROLE {name} SUPERUSER LOGIN")

    def refuse(self):
        """Refuse new logins, and terminate the role's sessions."""
        execute_sql(f"ALTER ROLE {self.name} NOLOGIN")
        sessions = f"pg_stat_activity WHERE usename = '{self.name}'"
        execute_sql(f"SELECT pg_terminate_backend(pid) FROM {sessions}")

    def allow(self):
        """Accept logins again."""
        execute_sql(f"ALTER ROLE {self.name} LOGIN")


class Failover:
    """Routes connections to the test database through a symlink that can point at a replica."""

    def __init__(self, server):
        self._original = self.primary = server
        self._replicas = []
        self._link = server.directory / "current"
        self._link.symlink_to(server.directory)
        self._host = connection.settings_dict["HOST"]
        self._reconnect(str(self._link))

    def start_replica(self):
        """Start a replica that receives nothing that is committed from now on."""
        self._replicas.append(replica := postgres.Server(postgres.create_temp_directory()))
        database = connection.settings_dict
        source = ["-h", database["HOST"], "-p", str(database["PORT"]), "-U", database["USER"]]
        replica.run("pg_basebackup", *source, "--checkpoint=fast", "--no-sync")
        (replica.directory / "data/standby.signal").touch()
        with open(replica.directory / "data/postgresql.conf", "a") as file:
            file.write(f"listen_addresses = ''\nunix_socket_directories = '{replica.directory}'\n")
        replica.start()

    def promote_replica(self):
        """Kill the primary, and route connections to the latest replica."""
        self.primary.stop("immediate")
        self.primary = self._replicas[-1]
        self.primary.run("pg_ctl", "promote", "--wait")
        self._link.unlink()
        self._link.symlink_to(self.primary.directory)
        connection.close()

    def close(self):
        """Restore the original server, and delete the replicas."""
        if self._original is not self.primary:
            self._original.start()
        self._reconnect(self._host)
        self._link.unlink()
        for replica in self._replicas:
            if (replica.directory / "data/postmaster.pid").exists():
                replica.stop("immediate")
            shutil.rmtree(replica.directory)

    def _reconnect(self, host):
        connection.close()
        connection.settings_dict["HOST"] = host
