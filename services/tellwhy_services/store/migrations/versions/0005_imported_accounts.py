"""Accounts' own rate limits, where their keys came from, and which secrets the gateway has."""

import sqlalchemy as sa
from alembic import op

revision = "0005"
down_revision = "0004"


def upgrade() -> None:
    for column in (
        sa.Column("rate_limit", sa.Text()),
        sa.Column("minted", sa.Boolean(), nullable=False, server_default=sa.true()),
        sa.Column("retired_key_hashes", sa.Text()),
    ):
        op.add_column("accounts", column)
    rotated = sa.text("retired_key_hashes IS NOT NULL")
    op.create_index(
        "ix_accounts_rotated", "accounts", ["id"], sqlite_where=rotated, postgresql_where=rotated
    )
    op.create_table(
        "secret_fingerprints",
        sa.Column("fingerprint", sa.Text(), primary_key=True),
        sa.Column("source", sa.Text(), nullable=False),
    )
