"""Acknowledgements: a person's note that an incident or a dark account is being dealt with."""

from collections.abc import Collection

from sqlalchemy import Connection

from tellwhy import scrub
from tellwhy._internal import printable
from tellwhy_services.errors import InputError
from tellwhy_services.queries.views import Acknowledgement, Moment
from tellwhy_services.store import Store
from tellwhy_services.store.incidents import NoteKind, read_notes, write_note

MAX_NOTE_LENGTH = 1000


def acknowledgements(
    db: Connection, kind: NoteKind, subjects: Collection[str]
) -> dict[str, Acknowledgement]:
    notes = read_notes(db, kind, subjects)
    return {subject: Acknowledgement(Moment(at), note) for subject, (at, note) in notes.items()}


def save_note(store: Store, kind: NoteKind, subject: str, note: str, now: float) -> Acknowledgement:
    """It replaces the one before."""
    if len(note) > MAX_NOTE_LENGTH:
        raise InputError(
            f"The note has {len(note):,} characters, and may have {MAX_NOTE_LENGTH:,}."
        )
    note = printable(scrub(" ".join(note.split())))
    with store.write() as db:
        write_note(db, kind, subject, now, note)
    return Acknowledgement(Moment(now), note)
