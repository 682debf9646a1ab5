"""The inspector's sessions that were signed out before they expired."""

from sqlalchemy import select

from tellwhy_services.store.database import Store, upsert
from tellwhy_services.store.schema import revoked_sessions


def revoke_session(store: Store, session_id: str, expires_at: float, expired_before: float) -> None:
    """Also forgets the sessions that expired before `expired_before`."""
    with store.write() as db:
        db.execute(revoked_sessions.delete().where(revoked_sessions.c.expires_at < expired_before))
        row = upsert(db, revoked_sessions).values(id=session_id, expires_at=expires_at)
        db.execute(row.on_conflict_do_nothing())


def is_revoked(store: Store, session_id: str) -> bool:
    with store.read() as db:
        return db.scalar(select(revoked_sessions.c.id).filter_by(id=session_id)) is not None
