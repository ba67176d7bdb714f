"""graphile-worker: Node.js workers, and a producer that uses its SQL API. It keeps no result."""

import os
import subprocess
import sys
from pathlib import Path

import psycopg

from benchmarks.install import NPM_PREFIX

SCRIPT = Path(__file__).with_name("graphile_worker.mjs")


def install():
    if not (NPM_PREFIX / "node_modules").exists():
        sys.exit("graphile-worker is missing. Install Node.js, and run `make bench` again.")
    subprocess.run(["node", SCRIPT, "install", NPM_PREFIX], check=True)


def serve():
    # Otherwise it logs a line for each job.
    os.environ["NO_LOG_SUCCESS"] = "1"
    os.execvp("node", ["node", SCRIPT, "serve", NPM_PREFIX])


def connect():
    cursor = psycopg.connect(os.environ["DATABASE_URL"], autocommit=True).cursor()

    def send(body, number):
        cursor.execute("SELECT FROM graphile_worker.add_job(%s, %s::json)", (body, str(number)))

    def send_many(body, numbers):
        statement = """
            SELECT count(*) FROM graphile_worker.add_jobs(ARRAY(
                SELECT json_populate_record(
                    NULL::graphile_worker.job_spec,
                    json_build_object('identifier', %s::text, 'payload', number)
                )
                FROM unnest(%s::bigint[]) AS number
            ))
        """
        cursor.execute(statement, (body, numbers))

    return send, send_many
