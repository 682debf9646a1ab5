"""Which received spans and logs are free of content. `content_removal` cleans the others."""

import sqlalchemy as sa
from alembic import op

revision = "0010"
down_revision = "0009"


def upgrade() -> None:
    for table in ("spans", "logs"):
        op.add_column(table, sa.Column("filtered", sa.Boolean()))
        op.execute(
            f"INSERT INTO sequences (name, value) SELECT 'content removed from {table}', -1"
            f" WHERE EXISTS (SELECT 1 FROM {table})"
        )
