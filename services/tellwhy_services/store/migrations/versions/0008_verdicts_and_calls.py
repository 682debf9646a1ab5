"""Each record's verdict, calls and packed spans; deferred counting; revoked sessions."""

import sqlalchemy as sa
from alembic import op

revision = "0008"
down_revision = "0007"

ID = sa.Text().with_variant(sa.Text(collation="C"), "postgresql")
ROW_NUMBER = sa.BigInteger().with_variant(sa.Integer(), "sqlite")


def upgrade() -> None:
    for column in (
        sa.Column("span_id", ID),
        sa.Column("imported", sa.Boolean(), nullable=False, server_default=sa.false()),
        sa.Column("operation", sa.Text()),
        sa.Column("key_id", sa.Text()),
        sa.Column("fault", sa.Text()),
        sa.Column("lasting", sa.Boolean(), nullable=False, server_default=sa.false()),
        sa.Column("scope", sa.Text()),
        sa.Column("packed_calls", sa.LargeBinary()),
        sa.Column("packed_spans", sa.LargeBinary()),
    ):
        op.add_column("requests", column)

    op.create_table(
        "failed_calls",
        sa.Column("request_id", ID, primary_key=True),
        sa.Column("number", sa.Integer(), primary_key=True),
        sa.Column("time", sa.Double(), nullable=False),
        sa.Column("connection", sa.Text()),
        sa.Column("model", sa.Text()),
        sa.Column("account_id", ID),
        sa.Column("outcome", sa.Text(), nullable=False),
        sa.Column("covered", sa.Boolean(), nullable=False),
        sa.Column("status", sa.Integer()),
        sa.Column("fault", sa.Text()),
        sa.Column("cause", sa.Text()),
        sa.Column("reason", sa.Text()),
        sa.Column("detail", sa.Text()),
    )
    op.create_index("ix_failed_calls_connection", "failed_calls", ["connection", "time"])
    op.create_table(
        "span_templates",
        sa.Column("seq", ROW_NUMBER, primary_key=True),
        sa.Column("used_until", sa.Double(), nullable=False),
        sa.Column("spans", sa.Text(), nullable=False),
    )
    op.create_index("ix_span_templates_used_until", "span_templates", ["used_until"])
    op.create_table(
        "uncounted",
        sa.Column("seq", ROW_NUMBER, primary_key=True),
        sa.Column("changes", sa.LargeBinary(), nullable=False),
    )
    op.create_table(
        "revoked_sessions",
        sa.Column("id", ID, primary_key=True),
        sa.Column("expires_at", sa.Double(), nullable=False),
    )
