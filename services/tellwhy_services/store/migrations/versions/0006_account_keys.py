"""Several keys for an account, and whether one with its own upstream key may use shared ones."""

import sqlalchemy as sa
from alembic import op

revision = "0006"
down_revision = "0005"


def upgrade() -> None:
    op.add_column("accounts", sa.Column("customer_keys", sa.Text()))
    listed = sa.text("customer_keys IS NOT NULL")
    op.create_index(
        "ix_accounts_keys", "accounts", ["id"], sqlite_where=listed, postgresql_where=listed
    )
    op.add_column(
        "accounts",
        sa.Column("allow_shared_keys", sa.Boolean(), nullable=False, server_default=sa.false()),
    )
    # Own keys used to fall back to shared ones. That stays only where it gets around no cap.
    op.execute(
        "UPDATE accounts SET allow_shared_keys = true "
        "WHERE sealed_upstream_key IS NOT NULL AND limit_usd IS NULL"
    )
