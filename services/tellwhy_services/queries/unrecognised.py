"""Stored upstream errors, grouped and read again under the present rules.

The store keeps one line of each error, its `detail`, and no headers. Where the provider said
something, that line has the form `status N: WORDS [CODES]`, and those parts are diagnosed again.
"""

import json
import re
import textwrap
import zlib
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

from msgspec import Struct
from sqlalchemy import ColumnElement, func, select

from tellwhy import Diagnosis, Reason, Rule, diagnose
from tellwhy._internal import GatewayReason, printable
from tellwhy_services.queries.views import Moment
from tellwhy_services.store import Store
from tellwhy_services.store.schema import requests

MAX_ERRORS = 100_000
_MAX_PHRASE = 80

_DETAIL = re.compile(r"status ([1-9]\d\d): (.*)", re.DOTALL | re.ASCII)
_CODES = re.compile(r"(?:^| )\[(?!redacted\])([^\[\]]{1,150})\]$")
# Diagnosed from a malformed answer, so there is no error message for a rule to match.
_WITHOUT_AN_ERROR = (Reason.UNUSABLE_RESPONSE, Reason.BROKEN_STREAM)
# What differs between two errors of one kind: ids, numbers, and what was scrubbed or cut.
_VARIABLE = re.compile(r"(?<![\w-])(?=[A-Za-z_-]*+\d)[\w-]++|\[redacted\]", re.ASCII)
_PHRASE_BREAK = re.compile(rf"{_VARIABLE.pattern}| \| |[\u2026\ufffd]", re.ASCII)


class ErrorGroup(Struct, kw_only=True):
    """Errors that differ only in their ids and numbers.

    `detail`, `reason` and `request_id` are the latest one's. `accounts` are ids. They and the
    `connections` are in the order of how often they met the error.
    """

    status: int
    detail: str
    reason: str | None
    count: int
    accounts: list[str]
    connections: list[str]
    first: Moment
    last: Moment
    request_id: str


class UnrecognisedError(ErrorGroup, kw_only=True):
    """`rule` is a `[[diagnosis.rules]]` block that matches these errors.

    `reason` is the guess that the rule proposes, which need not be what was stored.
    """

    rule: str


class ChangedDiagnosis(ErrorGroup, kw_only=True):
    """`reason` is what was stored, and the `new_` fields are what the present rules say."""

    new_cause: str
    new_reason: str
    new_rule: str


def list_unrecognised(
    store: Store,
    rules: Sequence[Rule] = (),
    *,
    since: float | None = None,
    until: float | None = None,
    limit: int = 50,
) -> list[UnrecognisedError]:
    """Errors whose cause was a guess, and that no rule covers now. The commonest first."""
    guessed = func.coalesce(requests.c.basis, "").not_in(("field", "wording"))
    unrecognised = (
        _with_rule(group, now.reason)
        for group, now in _replay(store, rules, [guessed], since, until, by_reason=False)
        if now.is_guess
    )
    return list(islice(unrecognised, limit))


def list_changes(
    store: Store, rules: Sequence[Rule], *, since: float | None = None
) -> tuple[int, list[ChangedDiagnosis]]:
    """How many stored errors were read again, and those whose reason would now differ."""
    own_rules = {rule.name for rule in rules}
    total, changes = 0, []
    for group, now in _replay(store, rules, [], since, None, by_reason=True):
        total += group.count
        # The stored reason may rest on a header, a field or route evidence that `detail` lacks.
        is_hidden = group.basis == "field" and now.basis != "field"
        is_hidden |= group.reason not in list(Reason) and now.basis == "status"
        is_hidden |= group.reason == Reason.SHARED_BUDGET and group.basis is None
        if now.reason != group.reason and (now.rule in own_rules or not is_hidden):
            changes.append(
                ChangedDiagnosis(
                    **group.fields(), new_cause=now.cause, new_reason=now.reason, new_rule=now.rule
                )
            )
    return total, changes


def without_variables(message: str) -> str:
    """The same for errors that differ only in their ids and numbers."""
    return _VARIABLE.sub("#", message)


@dataclass(frozen=True, slots=True)
class _StoredError:
    status: int
    message: str
    codes: tuple[str, ...]

    def diagnose(self, rules: Sequence[Rule]) -> Diagnosis | None:
        error = {"message": self.message, "details": [{"code": code} for code in self.codes]}
        return diagnose(self.status, json.dumps({"error": error}), rules=rules)


@dataclass(slots=True)
class _Group:
    error: _StoredError
    detail: str
    reason: str | None
    basis: str | None
    request_id: str
    last: float
    first: float = 0
    count: int = 0
    refused_everyone: bool = False
    accounts: Counter[str | None] = field(default_factory=Counter)
    connections: Counter[str | None] = field(default_factory=Counter)

    def fields(self) -> dict[str, Any]:
        return {
            "status": self.error.status,
            "detail": self.detail,
            "reason": self.reason,
            "count": self.count,
            "accounts": [name for name, _ in self.accounts.most_common() if name],
            "connections": [name for name, _ in self.connections.most_common() if name],
            "first": Moment(self.first),
            "last": Moment(self.last),
            "request_id": self.request_id,
        }


def _replay(
    store: Store,
    rules: Sequence[Rule],
    conditions: list[ColumnElement[bool]],
    since: float | None,
    until: float | None,
    *,
    by_reason: bool,
) -> Iterator[tuple[_Group, Diagnosis]]:
    it = requests.c
    names = "id", "time", "detail", "upstream_status", "reason", "basis", "account_id", "connection"
    query = select(*it[names])
    # A refusal during a cooldown repeats an earlier error's detail, and no upstream sent it.
    was_sent = it.upstream_status.is_not(None) | it.basis.is_not(None)
    was_sent &= func.coalesce(it.source, "") != "cooldown"
    was_sent &= func.coalesce(it.reason, "").not_in(_WITHOUT_AN_ERROR)
    query = query.where(it.code.is_not(None), it.detail.is_not(None), was_sent, *conditions)
    if since is not None:
        query = query.where(it.time >= since)
    if until is not None:
        query = query.where(it.time < until)
    with store.read() as db:
        rows = db.execute(query.order_by(it.time.desc()).limit(MAX_ERRORS)).all()
    groups: dict[object, _Group] = {}
    for id_, time, detail, status, reason, basis, account, connection in rows:
        if (error := _parse(detail, status)) is None:
            continue
        kind = error.status, without_variables(error.message), error.codes, by_reason and reason
        if (group := groups.get(kind)) is None:
            group = groups[kind] = _Group(error, detail, reason, basis, id_, time)
        group.first = time
        group.count += 1
        group.refused_everyone |= reason == GatewayReason.REFUSES_EVERYONE
        group.accounts[account] += 1
        group.connections[connection] += 1
    for group in sorted(groups.values(), key=lambda group: -group.count):
        if diagnosis := group.error.diagnose(rules):
            yield group, diagnosis


def _parse(detail: str, upstream_status: int | None) -> _StoredError | None:
    if not (parts := _DETAIL.fullmatch(detail)):
        is_error = upstream_status is not None and upstream_status >= 400
        return _StoredError(upstream_status or 0, "", ()) if is_error else None
    status, message = int(parts[1]), parts[2]
    if codes := _CODES.search(message):
        return _StoredError(status, message[: codes.start()], tuple(codes[1].split(", ")))
    return _StoredError(status, message, ())


def _with_rule(group: _Group, guess: Reason) -> UnrecognisedError:
    note = "a guess"
    # No rule can give `refuses_everyone`. `forbidden` is the nearest that blames no request.
    if group.refused_everyone:
        guess, note = Reason.FORBIDDEN, "a guess, because every account was refused"
    fields = group.fields()
    fields["reason"] = guess.value
    return UnrecognisedError(**fields, rule=_rule_block(group.error, guess, note))


def _rule_block(error: _StoredError, guess: Reason, note: str) -> str:
    """Provider text stands only inside a TOML string, and `says` reads it as a plain phrase."""
    pieces = (piece.strip(" .,:;([") for piece in _PHRASE_BREAK.split(printable(error.message)))
    phrase = max(pieces, key=len)
    if len(phrase) > _MAX_PHRASE:
        phrase = textwrap.wrap(phrase, _MAX_PHRASE, break_on_hyphens=False)[0]
    conditions: dict[str, object] = {"statuses": [error.status]}
    if len(phrase) > 1:
        conditions["says"] = [phrase]
    elif error.codes:
        conditions["codes"] = [printable(error.codes[0])]
    lines = [
        f"{key} = {json.dumps(value, ensure_ascii=False)}" for key, value in conditions.items()
    ]
    name = f"error-{error.status}-{zlib.crc32(''.join(lines).encode()):08x}"
    reason = f'reason = "{guess}"  # {note}: put the true reason here'
    return "\n".join(["[[diagnosis.rules]]", f'name = "{name}"', reason, *lines])
