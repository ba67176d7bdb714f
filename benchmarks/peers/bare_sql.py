"""The limit for enqueuing: psycopg, and a table with one index."""

import os

import psycopg


def _connection():
    return psycopg.connect(os.environ["DATABASE_URL"], autocommit=True)


def install():
    _connection().execute("CREATE TABLE job (id bigserial PRIMARY KEY, name text, input text)")


def connect():
    cursor = _connection().cursor()

    def send(body, number):
        statement = "INSERT INTO job (name, input) VALUES (%s, %s) RETURNING id"
        cursor.execute(statement, (body, f"[{number}]")).fetchone()

    def send_many(body, numbers):
        with cursor.copy("COPY job (name, input) FROM STDIN") as copy:
            for number in numbers:
                copy.write_row((body, f"[{number}]"))

    return send, send_many
