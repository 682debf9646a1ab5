"""Streaks of accounts and connections alike, and requests that are counted once."""

import json
import time
from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "0003"
down_revision = "0002"

ID = sa.Text().with_variant(sa.Text(collation="C"), "postgresql")
LASTING_CODES = ("allowance_exhausted", "key_invalid", "subscription_inactive")
KEY_CAUSES = ("quota", "credential")


def upgrade() -> None:
    op.add_column("requests", sa.Column("received_at", sa.Double()))
    received = sa.text("received_at IS NOT NULL")
    op.create_index(
        "ix_requests_received",
        "requests",
        ["received_at", "seq"],
        sqlite_where=received,
        postgresql_where=received,
    )
    for name in ("successes_before", "failures_before"):
        op.add_column("alerts", sa.Column(name, sa.BigInteger()))
    op.create_table(
        "writers",
        sa.Column("id", sa.Text(), primary_key=True),
        sa.Column("batch", sa.BigInteger(), nullable=False),
        sa.Column("written_at", sa.Double(), nullable=False),
    )
    activity = op.create_table(
        "activity",
        sa.Column("kind", sa.Text(), primary_key=True),
        sa.Column("subject", ID, primary_key=True),
        sa.Column("may_count", sa.Boolean(), nullable=False),
        sa.Column("updated_at", sa.Double(), nullable=False),
        sa.Column("state", sa.Text(), nullable=False),
    )
    op.create_index("ix_activity_may_count", "activity", ["may_count"])
    op.bulk_insert(activity, [*_accounts(), *_connections()])
    op.drop_table("account_activity")
    _count_cancelled_apart()


def _accounts() -> list[dict[str, Any]]:
    query = """
        SELECT a.*, r.cause, r.reason, r.transport_code, r.own_key, r.should_retry
        FROM account_activity a LEFT JOIN requests r ON r.id = a.last_request_id
    """
    rows = []
    for old in op.get_bind().execute(sa.text(query)):
        state = {"general": _served(old.last_success_at)}
        if old.failing_since is not None:
            of_a_key = old.cause in KEY_CAUSES
            latest = {
                "at": old.last_failure_at,
                "lasting": old.last_code in LASTING_CODES or (of_a_key and not old.should_retry),
                "code": old.last_code,
                "cause": old.cause,
                "reason": old.reason,
                "transport_code": old.transport_code,
                "request_id": old.last_request_id,
            }
            on_key = old.last_code == "allowance_exhausted" or (of_a_key and old.own_key)
            failing = _failing(old.failing_since, old.failures, latest)
            state.setdefault("on_key" if on_key else "general", {}).update(failing)
        rows.append(_row("account", old.account_id, state, old.last_failure_at))
    return rows


def _connections() -> list[dict[str, Any]]:
    db = op.get_bind()
    served = """
        SELECT connection, max(time + duration_s) FROM requests
        WHERE connection IS NOT NULL AND code IS NULL AND NOT cancelled AND inference
        GROUP BY connection
    """
    failing = "SELECT * FROM connection_health WHERE model = '' AND failing_since IS NOT NULL"
    states = {name: {"general": _served(at)} for name, at in db.execute(sa.text(served))}
    failed_at = {}
    for old in db.execute(sa.text(failing)):
        latest = {
            "at": old.last_error_at or old.failing_since,
            "lasting": old.last_error_type in KEY_CAUSES,
            "cause": old.last_error_type,
            "reason": old.reason,
            "transport_code": old.transport_code,
            "request_id": old.last_request_id,
        }
        failed_at[old.connection] = latest["at"]
        # Their number was not kept. Several were taken to count, and they still do.
        failures = max(old.backoff_level, 3) if latest["at"] > old.failing_since else 1
        general = states.setdefault(old.connection, {"general": {}})["general"]
        general.update(_failing(old.failing_since, failures, latest), cleared_until=0)
    return [_row("connection", name, state, failed_at.get(name)) for name, state in states.items()]


def _served(at: float | None) -> dict[str, Any]:
    return {} if at is None else {"last_success_at": at, "cleared_until": at}


def _failing(since: float, failures: int, latest: dict[str, Any]) -> dict[str, Any]:
    return {
        "bursts": [[latest["at"], since, failures]],
        "latest": latest,
        "latest_lasting": latest if latest["lasting"] else None,
    }


def _row(kind: str, subject: str, state: dict[str, Any], failed_at: float | None) -> dict[str, Any]:
    return {
        "kind": kind,
        "subject": subject,
        "may_count": any("latest" in streak for streak in state.values()),
        "updated_at": time.time(),
        "state": json.dumps({"subject": [kind, subject], "witnessed_at": failed_at, **state}),
    }


def _count_cancelled_apart() -> None:
    """They were counted among the successes."""
    db = op.get_bind()
    cancelled = "SELECT time, connection FROM requests WHERE cancelled AND code IS NULL"
    counts: dict[tuple[int, str], int] = {}
    for at, connection in db.execute(sa.text(cancelled)):
        key = int(at // 60 * 60), connection or ""
        counts[key] = counts.get(key, 0) + 1
    if rows := [{"minute": at, "name": name, "n": n} for (at, name), n in counts.items()]:
        where = (
            "minute = :minute AND code = '' AND cause = '' AND reason = '' AND connection = :name"
        )
        for statement in (
            "INSERT INTO request_counts (minute, code, cause, reason, connection, count) "
            f"SELECT minute, 'cancelled', '', '', connection, :n FROM request_counts WHERE {where}",
            f"UPDATE request_counts SET count = count - :n WHERE {where}",
        ):
            db.execute(sa.text(statement), rows)
        op.execute("DELETE FROM request_counts WHERE count <= 0")
