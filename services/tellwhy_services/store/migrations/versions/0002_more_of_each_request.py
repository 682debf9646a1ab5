"""More of each request's record, and the owners of stored responses."""

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"

ID = sa.Text().with_variant(sa.Text(collation="C"), "postgresql")


def upgrade() -> None:
    # Neither database rewrites its rows for these.
    for column in (
        sa.Column("service", sa.Text()),
        sa.Column("inference", sa.Boolean(), nullable=False, server_default=sa.true()),
        sa.Column("unanswered_s", sa.Double()),
        sa.Column("basis", sa.Text()),
    ):
        op.add_column("requests", column)
    op.execute("UPDATE requests SET inference = false WHERE route = '/v1/models'")

    op.create_table(
        "stored_responses",
        sa.Column("id", ID, primary_key=True),
        sa.Column("account_id", ID, nullable=False),
        sa.Column("connection", sa.Text(), nullable=False),
        sa.Column("own_key", sa.Boolean(), nullable=False),
        sa.Column("created_at", sa.Double(), nullable=False),
    )
    op.create_index("ix_stored_responses_created_at", "stored_responses", ["created_at"])
