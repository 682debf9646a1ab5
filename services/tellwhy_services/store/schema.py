"""The tables. Times are Unix seconds. A change here needs a migration, and a test says so."""

import json
import zlib
from typing import Any

import msgspec
from sqlalchemy import (
    BigInteger,
    Boolean,
    Column,
    Dialect,
    Double,
    Index,
    Integer,
    LargeBinary,
    MetaData,
    Table,
    Text,
    TypeDecorator,
    false,
    text,
    true,
)

_encode_quickly = msgspec.json.Encoder(enc_hook=str).encode
_encode = json.JSONEncoder(separators=(",", ":"), default=str).encode


def json_text(value: object) -> str | None:
    if value is None:
        return None
    try:
        return _encode_quickly(value).decode("ascii")
    except (UnicodeError, TypeError):
        # Only the standard encoder escapes what is not ASCII, and it takes several times as long.
        return _encode(value)


class JsonText(TypeDecorator[Any]):
    """JSON as ASCII text, because PostgreSQL's own types refuse values that spans can hold."""

    impl = Text
    cache_ok = True

    def process_bind_param(self, value: Any, dialect: Dialect) -> str | None:
        return json_text(value)

    def process_result_value(self, value: str | None, dialect: Dialect) -> Any:
        return None if value is None else json.loads(value)


def compressed(text: str) -> bytes:
    return zlib.compress(text.encode())


class CompressedText(TypeDecorator[str]):
    impl = LargeBinary
    cache_ok = True

    def process_bind_param(self, value: str | None, dialect: Dialect) -> bytes | None:
        return None if value is None else compressed(value)

    def process_result_value(self, value: bytes | None, dialect: Dialect) -> str | None:
        return None if value is None else zlib.decompress(value).decode()


def _index_where(name: str, condition: str, *columns: str) -> Index:
    return Index(name, *columns, sqlite_where=text(condition), postgresql_where=text(condition))


# SQLite makes a primary key its rowid only if the type is exactly INTEGER.
RowNumber = BigInteger().with_variant(Integer, "sqlite")
# Compared bytewise, so that a prefix search is a range scan.
Id = Text().with_variant(Text(collation="C"), "postgresql")

metadata = MetaData()

# Counters and other single numbers. Incrementing one locks its row until the commit, so its numbers
# become visible in order and a reader misses none. Native sequences do not guarantee that.
sequences = Table(
    "sequences",
    metadata,
    Column("name", Text, primary_key=True),
    Column("value", BigInteger, nullable=False),
)

# A removed account leaves a tombstone without name or keys, so that every gateway sees the change.
accounts = Table(
    "accounts",
    metadata,
    Column("id", Id, primary_key=True),
    Column("name", Text, unique=True),
    Column("key_hash", Text, unique=True),
    Column("status", Text, nullable=False),
    Column("limit_usd", Double),
    Column("connection", Text),
    Column("sealed_upstream_key", Text),
    Column("created_at", Double, nullable=False),
    Column("revision", BigInteger, nullable=False, index=True),
    Column("rate_limit", Text),
    Column("minted", Boolean, nullable=False, server_default=true()),
    # Separated by spaces.
    Column("retired_key_hashes", Text),
    # JSON: every key with its name and state. Null where the three columns above say it all.
    Column("customer_keys", Text),
    Column("allow_shared_keys", Boolean, nullable=False, server_default=false()),
    _index_where("ix_accounts_rotated", "retired_key_hashes IS NOT NULL", "id"),
    _index_where("ix_accounts_keys", "customer_keys IS NOT NULL", "id"),
)

# Fingerprints of the gateway's secrets at its last start. `source` is a variable's name or a path.
secret_fingerprints = Table(
    "secret_fingerprints",
    metadata,
    Column("fingerprint", Text, primary_key=True),
    Column("source", Text, nullable=False),
)

# See `RequestRecord`. A row with a `service` was made from received spans. One with no
# `packed_calls` is an older release's and lacks the verdict, so read rows through `record_of`.
requests = Table(
    "requests",
    metadata,
    Column("seq", RowNumber, primary_key=True),
    Column("id", Id, nullable=False, unique=True),
    Column("time", Double, nullable=False, index=True),
    Column("duration_s", Double, nullable=False),
    Column("trace_id", Id, index=True),
    Column("route", Text),
    Column("account_id", Id),
    Column("connection", Text),
    Column("own_key", Boolean, nullable=False),
    Column("model", Text),
    Column("stream", Boolean, nullable=False),
    Column("body_bytes", Integer),
    Column("attempt", Integer),
    Column("client_request_id", Id),
    Column("upstream_request_id", Id),
    Column("status", Integer),
    Column("upstream_status", Integer),
    Column("cancelled", Boolean, nullable=False),
    Column("input_tokens", BigInteger),
    Column("output_tokens", BigInteger),
    Column("code", Text),
    Column("should_retry", Boolean),
    Column("sentence", Text),
    Column("cause", Text),
    Column("reason", Text),
    Column("source", Text),
    Column("transport_code", Text),
    Column("detail", Text),
    Column("service", Text),
    Column("inference", Boolean, nullable=False, server_default=true()),
    Column("unanswered_s", Double),
    Column("basis", Text),
    Column("received_at", Double),
    Column("span_id", Id),
    Column("imported", Boolean, nullable=False, server_default=false()),
    Column("operation", Text),
    Column("key_id", Text),
    Column("fault", Text),
    Column("lasting", Boolean, nullable=False, server_default=false()),
    Column("scope", Text),
    Column("packed_calls", LargeBinary),
    Column("packed_spans", LargeBinary),
    _index_where("ix_requests_received", "received_at IS NOT NULL", "received_at", "seq"),
    Index("ix_requests_account", "account_id", "time"),
    _index_where("ix_requests_failed", "code IS NOT NULL", "time"),
    _index_where("ix_requests_cancelled", "cancelled", "time"),
    _index_where("ix_requests_client_id", "client_request_id IS NOT NULL", "client_request_id"),
    _index_where(
        "ix_requests_upstream_id", "upstream_request_id IS NOT NULL", "upstream_request_id"
    ),
)

# Each call that failed or hung. `time` is its end. It is `covered` if its request succeeded anyway.
failed_calls = Table(
    "failed_calls",
    metadata,
    Column("request_id", Id, primary_key=True),
    Column("number", Integer, primary_key=True),
    Column("time", Double, nullable=False),
    Column("connection", Text),
    Column("model", Text),
    Column("account_id", Id),
    Column("outcome", Text, nullable=False),
    Column("covered", Boolean, nullable=False),
    Column("status", Integer),
    Column("fault", Text),
    Column("cause", Text),
    Column("reason", Text),
    Column("detail", Text),
    Index("ix_failed_calls_connection", "connection", "time"),
)

# What `requests.packed_spans` refers to. No request that began after `used_until` needs it.
span_templates = Table(
    "span_templates",
    metadata,
    Column("seq", RowNumber, primary_key=True),
    Column("used_until", Double, nullable=False, index=True),
    Column("spans", JsonText, nullable=False),
)

# The account and connection that own each id of upstream state.
stored_responses = Table(
    "stored_responses",
    metadata,
    Column("id", Id, primary_key=True),
    Column("account_id", Id, nullable=False),
    Column("connection", Text, nullable=False),
    Column("own_key", Boolean, nullable=False),
    Column("created_at", Double, nullable=False, index=True),
)

# `kind` and `status` are OpenTelemetry's names in lower case. `own` marks the gateway's spans.
# Those of other services have `received_at`: retention does not go by a foreign clock.
spans = Table(
    "spans",
    metadata,
    Column("seq", RowNumber, primary_key=True),
    Column("trace_id", Id, nullable=False),
    Column("span_id", Id, nullable=False),
    Column("parent_id", Id),
    Column("request_id", Id),
    Column("own", Boolean, nullable=False),
    Column("failed", Boolean, nullable=False),
    Column("service", Text),
    Column("name", Text, nullable=False),
    Column("kind", Text, nullable=False),
    Column("time", Double, nullable=False, index=True),
    Column("duration_s", Double, nullable=False),
    Column("status", Text, nullable=False),
    Column("status_message", Text),
    Column("attributes", JsonText, nullable=False),
    Column("events", JsonText),
    Column("links", JsonText),
    Column("resource", JsonText),
    Column("received_at", Double),
    # Null where release 0.1 wrote it: see `content_removal`.
    Column("filtered", Boolean),
    _index_where("ix_spans_received", "received_at IS NOT NULL", "received_at", "seq"),
    Index("ix_spans_identity", "trace_id", "span_id", unique=True),
    _index_where("ix_spans_failed", "failed", "trace_id"),
    _index_where("ix_spans_request", "request_id IS NOT NULL", "request_id"),
)

# A log record has no id, so duplicates are recognised by `digest`.
logs = Table(
    "logs",
    metadata,
    Column("seq", RowNumber, primary_key=True),
    Column("digest", Id, nullable=False, unique=True),
    Column("time", Double, nullable=False, index=True),
    Column("request_id", Id),
    Column("trace_id", Id),
    Column("span_id", Id),
    Column("own", Boolean, nullable=False),
    Column("service", Text),
    Column("level", Text, nullable=False),
    Column("message", Text, nullable=False),
    Column("attributes", JsonText, nullable=False),
    Column("received_at", Double),
    Column("filtered", Boolean),
    _index_where("ix_logs_received", "received_at IS NOT NULL", "received_at", "seq"),
    _index_where("ix_logs_request", "request_id IS NOT NULL", "request_id"),
    _index_where("ix_logs_trace", "trace_id IS NOT NULL", "trace_id"),
)

# `seq` comes from `sequences`, and is the cursor of every consumer.
events = Table(
    "events",
    metadata,
    Column("seq", RowNumber, primary_key=True, autoincrement=False),
    Column("id", Id, nullable=False, unique=True),
    Column("event", Text, nullable=False),
    Column("time", Double, nullable=False, index=True),
    Column("account_id", Id),
    Column("request_id", Id, index=True),
    Column("properties", JsonText, nullable=False),
)

# Every request, whether or not its record was kept. An empty text stands for none, and `minute`
# is the time at which the minute began. `code` may also be `cancelled`.
request_counts = Table(
    "request_counts",
    metadata,
    Column("minute", BigInteger, primary_key=True),
    Column("code", Text, primary_key=True),
    Column("cause", Text, primary_key=True),
    Column("reason", Text, primary_key=True),
    Column("connection", Text, primary_key=True),
    Column("count", BigInteger, nullable=False),
)

# Counters, summed over all processes. `Tally` lists the metrics.
totals = Table(
    "totals",
    metadata,
    Column("metric", Text, primary_key=True),
    Column("label", Text, primary_key=True),
    Column("value", Double, nullable=False),
)

# Changes to records that wait to be counted, because another process held the aggregates lock.
uncounted = Table(
    "uncounted",
    metadata,
    Column("seq", RowNumber, primary_key=True),
    Column("changes", LargeBinary, nullable=False),
)

# The last batch of counts that each process wrote, so that a repeated one is not counted twice.
writers = Table(
    "writers",
    metadata,
    Column("id", Text, primary_key=True),
    Column("batch", BigInteger, nullable=False),
    Column("written_at", Double, nullable=False),
)

# Written by release 234a4a4 only. The alert job moves its rows to `streaks`.
activity = Table(
    "activity",
    metadata,
    Column("kind", Text, primary_key=True),
    Column("subject", Id, primary_key=True),
    Column("may_count", Boolean, nullable=False, index=True),
    Column("updated_at", Double, nullable=False),
    Column("state", Text, nullable=False),
)

# Each account and connection that has had a call. `state` is its `Activity` in JSON, and the alert
# job reads those that are `watched`. Rows in `activity` and `alerts` are moved here.
streaks = Table(
    "streaks",
    metadata,
    Column("kind", Text, primary_key=True),
    Column("subject", Id, primary_key=True),
    Column("watched", Boolean, nullable=False, index=True),
    Column("updated_at", Double, nullable=False),
    Column("state", Text, nullable=False),
)

# Calls that the alert job has yet to judge and add to `call_counts`. Writers only append.
call_batches = Table(
    "call_batches",
    metadata,
    Column("seq", RowNumber, primary_key=True),
    Column("minute", BigInteger, nullable=False, index=True),
    Column("imported", Boolean, nullable=False),
    Column("counts", Text, nullable=False),
)

# Every call, whether or not its record was kept. `counts` is a `Counts` in JSON, and the numbers
# before it are its `Totals`. An empty `model` stands for none.
call_counts = Table(
    "call_counts",
    metadata,
    Column("minute", BigInteger, primary_key=True),
    Column("connection", Id, primary_key=True),
    Column("model", Id, primary_key=True),
    Column("updated_at", Double, nullable=False, index=True),
    Column("served", BigInteger, nullable=False),
    Column("failed", BigInteger, nullable=False),
    Column("covered", BigInteger, nullable=False),
    Column("timed", BigInteger, nullable=False),
    Column("latency_sum", BigInteger, nullable=False),
    Column("counts", CompressedText, nullable=False),
)

# What is usual for each model of a connection. `state` is its `Detector` in JSON.
detectors = Table(
    "detectors",
    metadata,
    Column("connection", Id, primary_key=True),
    Column("updated_at", Double, nullable=False),
    Column("state", Text, nullable=False),
)

# `state` is an `Incident` in JSON. Its `harmed` accounts are apart, as lists do not need them.
incidents = Table(
    "incidents",
    metadata,
    Column("id", Id, primary_key=True),
    Column("opened_at", Double, nullable=False, index=True),
    Column("resolved_at", Double, index=True),
    Column("state", Text, nullable=False),
    Column("harmed", Text, nullable=False),
)

# The latest note on an incident or a dark account.
acknowledgements = Table(
    "acknowledgements",
    metadata,
    Column("kind", Text, primary_key=True),
    Column("subject", Id, primary_key=True),
    Column("time", Double, nullable=False),
    Column("note", Text, nullable=False),
)

# See `Health`. An empty `model` stands for the whole connection.
connection_health = Table(
    "connection_health",
    metadata,
    Column("connection", Text, primary_key=True),
    Column("model", Text, primary_key=True),
    Column("updated_at", Double, nullable=False),
    Column("config_digest", Text),
    Column("failing_since", Double),
    Column("last_error", Text),
    Column("last_error_at", Double),
    Column("last_error_type", Text),
    Column("last_error_source", Text),
    Column("last_status", Integer),
    Column("last_request_id", Text),
    Column("reason", Text),
    Column("transport_code", Text),
    Column("backoff_level", Integer, nullable=False),
    Column("raised_at", Double),
    Column("cooldown_until", Double),
    Column("blocking", Boolean, nullable=False),
)

# Written by release 234a4a4 only: its open alerts, which also move to `streaks`.
alerts = Table(
    "alerts",
    metadata,
    Column("kind", Text, primary_key=True),
    Column("subject", Text, primary_key=True),
    Column("since", Double, nullable=False),
    Column("fired_at", Double, nullable=False),
    Column("recovering_since", Double),
    Column("successes_before", BigInteger),
    Column("failures_before", BigInteger),
)

# Inspector sessions that were signed out, until their cookies expire.
revoked_sessions = Table(
    "revoked_sessions",
    metadata,
    Column("id", Id, primary_key=True),
    Column("expires_at", Double, nullable=False),
)

# See `Refused`. `lane` is a name in `sinks`.
set_aside = Table(
    "set_aside",
    metadata,
    Column("lane", Text, primary_key=True),
    Column("id", Id, primary_key=True),
    Column("seq", BigInteger, nullable=False),
    Column("event", JsonText, nullable=False),
    Column("error", Text, nullable=False),
    Column("refused_at", Double, nullable=False),
    Column("final", Boolean, nullable=False),
    Index("ix_set_aside_waiting", "lane", "final", "seq"),
)

# A sink has had every event up to `cursor`. One process serves it, while its lease lasts.
sinks = Table(
    "sinks",
    metadata,
    Column("name", Text, primary_key=True),
    Column("cursor", BigInteger, nullable=False),
    Column("lease_owner", Text),
    Column("lease_until", Double),
    Column("attempts", Integer, nullable=False),
    Column("next_attempt_at", Double),
    Column("last_delivered_at", Double),
    Column("last_error", Text),
    Column("last_error_at", Double),
)
