"""An index of the requests whose callers hung up."""

import sqlalchemy as sa
from alembic import op

revision = "0004"
down_revision = "0003"


def upgrade() -> None:
    only = sa.text("cancelled")
    op.create_index(
        "ix_requests_cancelled", "requests", ["time"], sqlite_where=only, postgresql_where=only
    )
