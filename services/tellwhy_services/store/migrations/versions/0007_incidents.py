"""Counts of calls for each minute, incidents, and streaks by the work that failed."""

import sqlalchemy as sa
from alembic import op

revision = "0007"
down_revision = "0006"

ID = sa.Text().with_variant(sa.Text(collation="C"), "postgresql")


def upgrade() -> None:
    op.create_table(
        "streaks",
        sa.Column("kind", sa.Text(), primary_key=True),
        sa.Column("subject", ID, primary_key=True),
        sa.Column("watched", sa.Boolean(), nullable=False, index=True),
        sa.Column("updated_at", sa.Double(), nullable=False),
        sa.Column("state", sa.Text(), nullable=False),
    )
    op.create_table(
        "call_batches",
        sa.Column("seq", sa.BigInteger().with_variant(sa.Integer(), "sqlite"), primary_key=True),
        sa.Column("minute", sa.BigInteger(), nullable=False, index=True),
        sa.Column("imported", sa.Boolean(), nullable=False),
        sa.Column("counts", sa.Text(), nullable=False),
    )
    op.create_table(
        "call_counts",
        sa.Column("minute", sa.BigInteger(), primary_key=True),
        sa.Column("connection", ID, primary_key=True),
        sa.Column("model", ID, primary_key=True),
        sa.Column("updated_at", sa.Double(), nullable=False, index=True),
        sa.Column("served", sa.BigInteger(), nullable=False),
        sa.Column("failed", sa.BigInteger(), nullable=False),
        sa.Column("covered", sa.BigInteger(), nullable=False),
        sa.Column("timed", sa.BigInteger(), nullable=False),
        sa.Column("latency_sum", sa.BigInteger(), nullable=False),
        sa.Column("counts", sa.LargeBinary(), nullable=False),
    )
    op.create_table(
        "detectors",
        sa.Column("connection", ID, primary_key=True),
        sa.Column("updated_at", sa.Double(), nullable=False),
        sa.Column("state", sa.Text(), nullable=False),
    )
    op.create_table(
        "incidents",
        sa.Column("id", ID, primary_key=True),
        sa.Column("opened_at", sa.Double(), nullable=False, index=True),
        sa.Column("resolved_at", sa.Double(), index=True),
        sa.Column("state", sa.Text(), nullable=False),
        sa.Column("harmed", sa.Text(), nullable=False),
    )
    op.create_table(
        "acknowledgements",
        sa.Column("kind", sa.Text(), primary_key=True),
        sa.Column("subject", ID, primary_key=True),
        sa.Column("time", sa.Double(), nullable=False),
        sa.Column("note", sa.Text(), nullable=False),
    )
