"""The first format."""

from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "0001"
down_revision = None

ROW_NUMBER = sa.BigInteger().with_variant(sa.Integer(), "sqlite")
ID = sa.Text().with_variant(sa.Text(collation="C"), "postgresql")


def _where_set(column: str) -> dict[str, Any]:
    condition = sa.text(f"{column} IS NOT NULL")
    return {"sqlite_where": condition, "postgresql_where": condition}


def upgrade() -> None:
    op.create_table(
        "account_activity",
        sa.Column("account_id", ID, nullable=False),
        sa.Column("last_success_at", sa.Double()),
        sa.Column("failing_since", sa.Double()),
        sa.Column("failures", sa.BigInteger(), nullable=False),
        sa.Column("last_failure_at", sa.Double()),
        sa.Column("last_code", sa.Text()),
        sa.Column("last_request_id", sa.Text()),
        sa.PrimaryKeyConstraint("account_id"),
    )
    op.create_index("ix_account_activity_failing_since", "account_activity", ["failing_since"])
    op.create_table(
        "accounts",
        sa.Column("id", ID, nullable=False),
        sa.Column("name", sa.Text()),
        sa.Column("key_hash", sa.Text()),
        sa.Column("status", sa.Text(), nullable=False),
        sa.Column("limit_usd", sa.Double()),
        sa.Column("connection", sa.Text()),
        sa.Column("sealed_upstream_key", sa.Text()),
        sa.Column("created_at", sa.Double(), nullable=False),
        sa.Column("revision", sa.BigInteger(), nullable=False),
        sa.PrimaryKeyConstraint("id"),
        sa.UniqueConstraint("key_hash"),
        sa.UniqueConstraint("name"),
    )
    op.create_index("ix_accounts_revision", "accounts", ["revision"])
    op.create_table(
        "alerts",
        sa.Column("kind", sa.Text(), nullable=False),
        sa.Column("subject", sa.Text(), nullable=False),
        sa.Column("since", sa.Double(), nullable=False),
        sa.Column("fired_at", sa.Double(), nullable=False),
        sa.Column("recovering_since", sa.Double()),
        sa.PrimaryKeyConstraint("kind", "subject"),
    )
    op.create_table(
        "connection_health",
        sa.Column("connection", sa.Text(), nullable=False),
        sa.Column("model", sa.Text(), nullable=False),
        sa.Column("updated_at", sa.Double(), nullable=False),
        sa.Column("config_digest", sa.Text()),
        sa.Column("failing_since", sa.Double()),
        sa.Column("last_error", sa.Text()),
        sa.Column("last_error_at", sa.Double()),
        sa.Column("last_error_type", sa.Text()),
        sa.Column("last_error_source", sa.Text()),
        sa.Column("last_status", sa.Integer()),
        sa.Column("last_request_id", sa.Text()),
        sa.Column("reason", sa.Text()),
        sa.Column("transport_code", sa.Text()),
        sa.Column("backoff_level", sa.Integer(), nullable=False),
        sa.Column("raised_at", sa.Double()),
        sa.Column("cooldown_until", sa.Double()),
        sa.Column("blocking", sa.Boolean(), nullable=False),
        sa.PrimaryKeyConstraint("connection", "model"),
    )
    op.create_table(
        "events",
        sa.Column("seq", ROW_NUMBER, autoincrement=False, nullable=False),
        sa.Column("id", ID, nullable=False),
        sa.Column("event", sa.Text(), nullable=False),
        sa.Column("time", sa.Double(), nullable=False),
        sa.Column("account_id", ID),
        sa.Column("request_id", ID),
        sa.Column("properties", sa.Text(), nullable=False),
        sa.PrimaryKeyConstraint("seq"),
        sa.UniqueConstraint("id"),
    )
    op.create_index("ix_events_request_id", "events", ["request_id"])
    op.create_index("ix_events_time", "events", ["time"])
    op.create_table(
        "logs",
        sa.Column("seq", ROW_NUMBER, nullable=False),
        sa.Column("digest", ID, nullable=False),
        sa.Column("time", sa.Double(), nullable=False),
        sa.Column("request_id", ID),
        sa.Column("trace_id", ID),
        sa.Column("span_id", ID),
        sa.Column("own", sa.Boolean(), nullable=False),
        sa.Column("service", sa.Text()),
        sa.Column("level", sa.Text(), nullable=False),
        sa.Column("message", sa.Text(), nullable=False),
        sa.Column("attributes", sa.Text(), nullable=False),
        sa.Column("received_at", sa.Double()),
        sa.PrimaryKeyConstraint("seq"),
        sa.UniqueConstraint("digest"),
    )
    op.create_index("ix_logs_received", "logs", ["received_at", "seq"], **_where_set("received_at"))
    op.create_index("ix_logs_request", "logs", ["request_id"], **_where_set("request_id"))
    op.create_index("ix_logs_time", "logs", ["time"])
    op.create_index("ix_logs_trace", "logs", ["trace_id"], **_where_set("trace_id"))
    op.create_table(
        "request_counts",
        sa.Column("minute", sa.BigInteger(), nullable=False),
        sa.Column("code", sa.Text(), nullable=False),
        sa.Column("cause", sa.Text(), nullable=False),
        sa.Column("reason", sa.Text(), nullable=False),
        sa.Column("connection", sa.Text(), nullable=False),
        sa.Column("count", sa.BigInteger(), nullable=False),
        sa.PrimaryKeyConstraint("minute", "code", "cause", "reason", "connection"),
    )
    op.create_table(
        "requests",
        sa.Column("seq", ROW_NUMBER, nullable=False),
        sa.Column("id", ID, nullable=False),
        sa.Column("time", sa.Double(), nullable=False),
        sa.Column("duration_s", sa.Double(), nullable=False),
        sa.Column("trace_id", ID),
        sa.Column("route", sa.Text()),
        sa.Column("account_id", ID),
        sa.Column("connection", sa.Text()),
        sa.Column("own_key", sa.Boolean(), nullable=False),
        sa.Column("model", sa.Text()),
        sa.Column("stream", sa.Boolean(), nullable=False),
        sa.Column("body_bytes", sa.Integer()),
        sa.Column("attempt", sa.Integer()),
        sa.Column("client_request_id", ID),
        sa.Column("upstream_request_id", ID),
        sa.Column("status", sa.Integer()),
        sa.Column("upstream_status", sa.Integer()),
        sa.Column("cancelled", sa.Boolean(), nullable=False),
        sa.Column("input_tokens", sa.BigInteger()),
        sa.Column("output_tokens", sa.BigInteger()),
        sa.Column("code", sa.Text()),
        sa.Column("should_retry", sa.Boolean()),
        sa.Column("sentence", sa.Text()),
        sa.Column("cause", sa.Text()),
        sa.Column("reason", sa.Text()),
        sa.Column("source", sa.Text()),
        sa.Column("transport_code", sa.Text()),
        sa.Column("detail", sa.Text()),
        sa.PrimaryKeyConstraint("seq"),
        sa.UniqueConstraint("id"),
    )
    op.create_index("ix_requests_account", "requests", ["account_id", "time"])
    op.create_index(
        "ix_requests_client_id",
        "requests",
        ["client_request_id"],
        **_where_set("client_request_id"),
    )
    op.create_index("ix_requests_failed", "requests", ["time"], **_where_set("code"))
    op.create_index("ix_requests_time", "requests", ["time"])
    op.create_index("ix_requests_trace_id", "requests", ["trace_id"])
    op.create_index(
        "ix_requests_upstream_id",
        "requests",
        ["upstream_request_id"],
        **_where_set("upstream_request_id"),
    )
    op.create_table(
        "sequences",
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("value", sa.BigInteger(), nullable=False),
        sa.PrimaryKeyConstraint("name"),
    )
    op.create_table(
        "sinks",
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("cursor", sa.BigInteger(), nullable=False),
        sa.Column("lease_owner", sa.Text()),
        sa.Column("lease_until", sa.Double()),
        sa.Column("attempts", sa.Integer(), nullable=False),
        sa.Column("next_attempt_at", sa.Double()),
        sa.Column("last_delivered_at", sa.Double()),
        sa.Column("last_error", sa.Text()),
        sa.Column("last_error_at", sa.Double()),
        sa.PrimaryKeyConstraint("name"),
    )
    op.create_table(
        "spans",
        sa.Column("seq", ROW_NUMBER, nullable=False),
        sa.Column("trace_id", ID, nullable=False),
        sa.Column("span_id", ID, nullable=False),
        sa.Column("parent_id", ID),
        sa.Column("request_id", ID),
        sa.Column("own", sa.Boolean(), nullable=False),
        sa.Column("failed", sa.Boolean(), nullable=False),
        sa.Column("service", sa.Text()),
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("kind", sa.Text(), nullable=False),
        sa.Column("time", sa.Double(), nullable=False),
        sa.Column("duration_s", sa.Double(), nullable=False),
        sa.Column("status", sa.Text(), nullable=False),
        sa.Column("status_message", sa.Text()),
        sa.Column("attributes", sa.Text(), nullable=False),
        sa.Column("events", sa.Text()),
        sa.Column("links", sa.Text()),
        sa.Column("resource", sa.Text()),
        sa.Column("received_at", sa.Double()),
        sa.PrimaryKeyConstraint("seq"),
    )
    failed = sa.text("failed")
    op.create_index(
        "ix_spans_failed", "spans", ["trace_id"], sqlite_where=failed, postgresql_where=failed
    )
    op.create_index("ix_spans_identity", "spans", ["trace_id", "span_id"], unique=True)
    op.create_index(
        "ix_spans_received", "spans", ["received_at", "seq"], **_where_set("received_at")
    )
    op.create_index("ix_spans_request", "spans", ["request_id"], **_where_set("request_id"))
    op.create_index("ix_spans_time", "spans", ["time"])
    op.create_table(
        "totals",
        sa.Column("metric", sa.Text(), nullable=False),
        sa.Column("label", sa.Text(), nullable=False),
        sa.Column("value", sa.Double(), nullable=False),
        sa.PrimaryKeyConstraint("metric", "label"),
    )
