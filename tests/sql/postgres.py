"""A private PostgreSQL server on 127.0.0.1, and a loader of Arrow tables."""

import os
import secrets
import shutil
import socket
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pyarrow as pa
import pytest

_SQL_TYPES = {
    pa.bool_(): "boolean",
    pa.int16(): "smallint",
    pa.int64(): "bigint",
    pa.float32(): "real",
    pa.float64(): "double precision",
    pa.string(): "text",
    pa.binary(): "bytea",
    pa.date32(): "date",
    pa.timestamp("us"): "timestamp",
}


@contextmanager
def start_server():
    """Yield an autocommit connection to a new server, or skip the test if PostgreSQL is not installed."""
    psycopg = pytest.importorskip("psycopg")
    initdb = max(Path("/usr/lib/postgresql").glob("*/bin/initdb"), default=None)
    if initdb is None:
        pytest.skip("PostgreSQL is not in /usr/lib/postgresql; install Debian's package postgresql")
    user = "nobody" if os.geteuid() == 0 else None  # PostgreSQL does not run as root
    password = secrets.token_hex()
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]

    with tempfile.TemporaryDirectory() as directory:  # `user` cannot enter the temporary directories of pytest

        def run_program(name, *arguments):
            command = [initdb.with_name(name), "--pgdata=data", *arguments]
            subprocess.run(command, check=True, cwd=directory, user=user, timeout=120)

        Path(directory, "password").write_text(password)
        if user:
            shutil.chown(directory, user)
            shutil.chown(Path(directory, "password"), user)
        run_program(
            "initdb", "-U", "test", "-A", "scram-sha-256", "--pwfile=password", "-E", "UTF8", "--no-locale", "-N"
        )
        options = f"-h 127.0.0.1 -p {port} -k '' -c fsync=off -c jit=off"
        run_program("pg_ctl", "start", "--wait", "--log=server.log", f"--options={options}")
        try:
            address = {"host": "127.0.0.1", "port": port, "dbname": "postgres"}
            with psycopg.connect(**address, user="test", password=password, autocommit=True) as connection:
                yield connection
        finally:
            run_program("pg_ctl", "stop", "--wait", "--mode=immediate")


def load_table(connection, table, sql_types=None):
    """Replace the table `events` by the rows of `table`. `sql_types` overrides the types of columns, by name."""
    connection.execute("DROP SCHEMA public CASCADE; CREATE SCHEMA public")
    connection.execute(f"CREATE TABLE events ({_declare_fields(connection, table.schema, sql_types or {})})")
    with connection.cursor().copy("COPY events FROM STDIN") as copy:
        for row in table.to_pylist():
            copy.write_row([tuple(value.values()) if isinstance(value, dict) else value for value in row.values()])


def _declare_fields(connection, fields, sql_types):
    declarations = []
    for field in fields:
        quoted_name = '"' + field.name.replace('"', '""') + '"'
        sql_type = sql_types.get(field.name) or _declare_type(connection, field.type)
        declarations.append(f"{quoted_name} {sql_type}")
    return ", ".join(declarations)


def _declare_type(connection, data_type):
    if pa.types.is_struct(data_type):
        type_name = f"struct_{secrets.token_hex(4)}"
        connection.execute(f"CREATE TYPE {type_name} AS ({_declare_fields(connection, data_type, {})})")
        return type_name
    if pa.types.is_list(data_type):
        return f"{_declare_type(connection, data_type.value_type)}[]"
    if pa.types.is_dictionary(data_type):
        return _declare_type(connection, data_type.value_type)
    return "numeric" if pa.types.is_decimal(data_type) else _SQL_TYPES[data_type]
