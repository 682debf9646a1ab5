"""Accounts by any part of their id or name, whatever its case and accents."""

import unicodedata
from collections.abc import Collection

from sqlalchemy import Connection, null, select

from tellwhy_services.queries.views import AccountName
from tellwhy_services.store.schema import accounts, activity, streaks

# Latin letters that Unicode does not decompose, as people type them on another keyboard.
_PLAIN_LETTERS = str.maketrans(
    dict(zip("øłđðħŧŋ\u0131", "olddhtni", strict=True)) | {"æ": "ae", "œ": "oe", "þ": "th"}
)


def accounts_named(db: Connection, part: str, *, exact_only: bool = False) -> list[AccountName]:
    """In alphabetical order, and last those that only other services' spans have named.

    An account whose whole id or name is `part` comes first. With `exact_only`, it hides the rest.
    """
    # Matched in Python, because SQLite folds the case of ASCII letters only.
    registered = select(accounts.c.id, accounts.c.name).where(accounts.c.name.is_not(None))
    # `activity` has those of release 234a4a4 until the alert job moves them to `streaks`.
    unregistered = (
        select(table.c.subject, null()).where(
            table.c.kind == "account", table.c.subject.not_in(select(accounts.c.id))
        )
        for table in (streaks, activity)
    )
    wanted = fold(part.strip())
    found = [
        AccountName(id_, name)
        for id_, name in db.execute(registered.union(*unregistered))
        if wanted in fold(name or "") or wanted in _searchable(id_, wanted)
    ]
    found.sort(key=lambda one: (one.name is None, sort_key(one.name or one.id)))
    if not wanted:
        return found
    alike = [one for one in found if wanted in (fold(one.id), fold(one.name or ""))]
    if exact_only:
        return [one for one in alike if part in (one.id, one.name)] or alike or found
    return alike + [one for one in found if one not in alike]


def names_of(db: Connection, ids: Collection[str | None]) -> dict[str, str]:
    named = select(accounts.c.id, accounts.c.name).where(accounts.c.name.is_not(None))
    return {row.id: row.name for row in db.execute(named.where(accounts.c.id.in_(ids)))}


def sort_key(name: str) -> tuple[str, str]:
    return fold(name), name


def fold(text: str) -> str:
    if text.isascii():
        return text.lower()
    letters = unicodedata.normalize("NFKD", text.casefold()).translate(_PLAIN_LETTERS)
    return "".join(letter for letter in letters if not unicodedata.combining(letter))


def _searchable(account_id: str, wanted: str) -> str:
    """Short words skip our random ids, where "ada" would match by chance."""
    folded = fold(account_id)
    return folded if len(wanted) >= 6 or not folded.startswith("acct_") else ""
