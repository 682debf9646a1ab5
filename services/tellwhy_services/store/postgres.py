"""A PostgreSQL engine on which no call waits for ever, directly or through PgBouncer."""

import time
from collections.abc import Generator, Sequence
from typing import Any, TypeVar

import psycopg
from sqlalchemy import URL, Engine, create_engine, event

from tellwhy_services.store.database import MAX_STATEMENT_S, MAX_WAIT_S

# The pool tests a connection before each use, and a healthy server answers at once.
_MAX_PING_S = 3

_Result = TypeVar("_Result")


class BoundedConnection(psycopg.Connection[Any]):
    """Has a client-side timeout. TCP keepalives miss a hung server, as its kernel still answers."""

    limit_s: float = MAX_STATEMENT_S

    def bind(self, statement: str, parameters: Sequence[object]) -> str:
        """With its parameters as literals, so that it can share a message with other statements."""
        return psycopg.ClientCursor(self).mogrify(statement, parameters)

    def wait(self, gen: Generator[Any, Any, _Result], *args: Any, **options: Any) -> _Result:
        return super().wait(self._until_deadline(gen), *args, **options)

    def _until_deadline(self, steps: Generator[Any, Any, _Result]) -> Generator[Any, Any, _Result]:
        # The driver comes back here ten times a second, whether or not the socket is ready.
        deadline, ready = time.monotonic() + self.limit_s, None
        try:
            while True:
                ready = yield steps.send(ready)
                if not ready and time.monotonic() > deadline:
                    self.pgconn.finish()
                    raise psycopg.OperationalError(f"it did not answer within {self.limit_s} s")
        except StopIteration as end:
            result: _Result = end.value
            return result


def create_postgres_engine(url: URL) -> Engine:
    engine = create_engine(
        url.set(drivername="postgresql+psycopg"),
        connect_args={
            "connect_timeout": MAX_WAIT_S,
            # Behind a pooler, the next transaction may run in a session that has not prepared it.
            "prepare_threshold": None,
        },
        pool_pre_ping=True,
        pool_timeout=MAX_WAIT_S,
        hide_parameters=True,
    )

    @event.listens_for(engine, "do_connect")
    def connect(_: object, __: object, args: Any, options: Any) -> BoundedConnection:
        return BoundedConnection.connect(*args, **options)

    @event.listens_for(engine, "checkin")
    def expect_ping(connection: BoundedConnection | None, _: object) -> None:
        if connection is not None:
            connection.limit_s = _MAX_PING_S

    return engine
