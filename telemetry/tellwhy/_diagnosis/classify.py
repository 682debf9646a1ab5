"""From an error to its diagnosis: structured fields first, wording second, status last.

Wording is read from the innermost error outwards, and a complaint before the advice after it.
"""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import islice
from typing import NamedTuple

from tellwhy._diagnosis import codes, details, meanings, waits
from tellwhy._diagnosis.concepts import Meaning, Mention, Mentions, read_concepts
from tellwhy._diagnosis.error_body import ErrorBody, code_key, read_error_body
from tellwhy._diagnosis.headers import Headers
from tellwhy._diagnosis.relays import inner_error, is_relayed, unwrap
from tellwhy._diagnosis.request import SentRequest
from tellwhy._diagnosis.result import Basis, Diagnosis
from tellwhy._diagnosis.rule import Rule, matches
from tellwhy._errors.codes import Cause, Scope
from tellwhy._errors.reasons import Reason
from tellwhy._scrubbing import scrub, scrub_emails
from tellwhy._text import one_line

_SHORT_WAIT_S = 120
_LONG_WAIT_S = 3600
# Text in a 200 that is longer than this is taken for a completion.
_MAX_BARE_ERROR = 200
# An error is read again each time that a caller's own words are taken out of it.
_MAX_READINGS = 5
_MAX_RIVALS = 8
_MAX_CACHED_MESSAGES = 256
# After its title and heading, a page goes on to menus and advice.
_MAX_PAGE_TEXT = 200
# Stands for an error that has no status of its own, as in a stream.
_NO_STATUS = 200
_ABOUT_THE_ACCOUNT = (401, 402, 403, 429)
_PLAIN_THROTTLE = re.compile(r"rate limit exceeded\.?", re.IGNORECASE)
_NOWHERE = [Mention(-1e6, -1e6, 0, 0)]
_FAILURE_CODE = re.compile(r"error|failed|insufficient_", re.IGNORECASE)
_TITLE = re.compile(rb"<title>([^<]{1,200})</title>", re.IGNORECASE)
# A later clause that tells the reader what to do, up to the end of its sentence.
_ADVICE = re.compile(
    r"(?<=[.!,;\u3002\uff0c\uff01\uff1b]) ?(?:(?:please|if|to|for (?:more|higher)|you (?:can|may)"
    r"|upgrade|subscribe|buy|purchase|add|get|visit|see|contact|consider|need)\b|请|如)"
    r"(?:[^.!?|\u3002]|\.(?=\S))*+",
    re.IGNORECASE,
)
_STATUS_OF_CODE = {
    code_key(code): status for status, listed in codes.STATUS_OF_CODE.items() for code in listed
}


class _Match(NamedTuple):
    """`span` is where the message says it, if it does. A `weak` match is only a hint."""

    rule: str
    reason: Reason
    scope: Scope | None
    basis: Basis
    span: tuple[int, int] | None = None
    weak: bool = False


def classify(
    status: int, body: bytes, headers: Headers, rules: Sequence[Rule], request: bytes | None
) -> Diagnosis:
    """What a response means that is already known not to be a success.

    The headers have lower-case names.
    """
    error = read_error_body(body)
    if error_type := headers.get("x-amzn-errortype"):
        error.codes.append(error_type.partition(":")[0][:80])
    reading = Reading(status, error, headers, SentRequest(request))
    if 200 <= status < 300 and not _holds_an_error(error):
        return _unusable(reading, body, rules)
    return reading.diagnose(rules)


class Reading:
    """One error, laid out for the tables. `status` is None where only its text is known."""

    def __init__(
        self, status: int | None, error: ErrorBody, headers: Mapping[str, str], sent: SentRequest
    ) -> None:
        self.status, self.error, self.headers, self.sent = status, error, headers, sent
        self.text, self.classes, said_wait = _read_message(error.text, error.is_page)
        self.field_wait = waits.wait_in_fields(error, headers)
        self.body_wait = said_wait if self.field_wait is None else self.field_wait
        self.header_wait = waits.wait_in_headers(headers)
        outer = _NO_STATUS if status is None or 200 <= status < 300 else status
        self.stated_status = _status_within(outer, error.status, error.codes)
        self.inner_status = self._quoted_status()

    def diagnose(self, rules: Sequence[Rule]) -> Diagnosis:
        match, error, sent = self.decide(rules), self.error, self.sent
        is_redirect = self.status is not None and 300 <= self.status < 400
        if is_redirect and (location := self.headers.get("location")):
            return self.diagnosis(match, details.redirect(self.status, location))
        diagnosis = self.diagnosis(match, details.detail(error, sent, self.status))
        if match.reason.cause is not Cause.REQUEST:
            return diagnosis
        facts = details.safe_facts(match.reason, error, sent)
        return replace(diagnosis, facts=facts, quote=details.quote(error, sent))

    def decide(self, own_rules: Sequence[Rule]) -> _Match:
        """The first match that does not rest on the caller's own words."""
        repeated: list[str] = []
        about_the_account = self.stated_status in _ABOUT_THE_ACCOUNT
        for _ in range(_MAX_READINGS):
            signs = self._signs(repeated)
            match, text = self._own_match(own_rules, signs, repeated) or _built_in_match(signs)
            if match.span is None or match.reason.cause is Cause.REQUEST:
                return match
            span = self.sent.repeated(text, match.span, about_the_account=about_the_account)
            if span is None:
                return match
            repeated.append(text[slice(*span)].strip())
        return signs.by_status({})

    def diagnosis(self, match: _Match, detail: str) -> Diagnosis:
        reason = match.reason
        return Diagnosis(
            reason.cause,
            reason,
            match.scope or reason.scope,
            self._wait(reason.cause),
            one_line(detail, details.MAX_DETAIL),
            match.rule,
            basis=match.basis,
            relayed=is_relayed(self.error, self.headers),
            status=None if self.inner_status == _NO_STATUS else self.inner_status,
        )

    def _quoted_status(self) -> int:
        """A relay's own status says less than one that it quotes from behind it."""
        stated, error = self.stated_status, self.error
        if stated not in (_NO_STATUS, 400) and stated < 500:
            return stated
        quoted, _, marker = inner_error("" if error.is_page else error.text)
        if stated != 400:
            number = quoted or error.quoted_status or error.status
            return _status_within(
                stated, number, [*error.codes, *error.quoted_codes, *self.classes]
            )
        # Some relays answer 400 for whatever went wrong. A 404 from behind one is not its route.
        is_wrapped = marker and quoted != 404 and not self.sent.holds(marker)
        return quoted if quoted and is_wrapped else stated

    def _signs(self, left_out: Sequence[str]) -> "_Signs":
        wait = self._longest_wait()
        return _Signs(
            # A model's name can be any words.
            _without(self.text, [*filter(None, [self.sent.model]), *left_out]),
            tuple(self.error.codes),
            tuple(self.error.quoted_codes),
            self.classes,
            self.stated_status,
            self.inner_status,
            self._implied_concepts(wait),
            is_page=self.error.is_page,
            is_over_the_whole_limit=self._asks_for_more_than_the_limit(),
            wait_is_from_wording=wait not in (self.field_wait, self.header_wait),
        )

    def _own_match(
        self, rules: Sequence[Rule], signs: "_Signs", left_out: Sequence[str]
    ) -> tuple[_Match, str] | None:
        """An operator writes a rule from the detail, with its outer status and its wrapping."""
        if not rules:
            return None
        statuses = {self.status or 500, self.inner_status}
        return signs.first_rule(rules, statuses, [_without(self.error.text, left_out)])

    def _longest_wait(self) -> float | None:
        """The longest of the waits that show how long the limit lasts."""
        waited = [] if self.body_wait is None else [self.body_wait]
        # Servers put a Retry-After on a 402 or a 503 out of habit, and an hour is a usual default.
        if self.header_wait is not None and self.inner_status == 429:
            if self.header_wait != _LONG_WAIT_S and not _PLAIN_THROTTLE.fullmatch(self.text):
                waited.append(self.header_wait)
        return max(waited, default=None)

    def _implied_concepts(self, wait: float | None) -> tuple[str, ...]:
        """Concepts that come from the fields and the request, and not from words."""
        model = self.sent.model
        # one-api puts its upstream's status in `param`.
        param = self.error.fields.get("param", "")
        shown = {
            "LONG_WAIT": wait is not None and wait >= _LONG_WAIT_S,
            "SHORT_WAIT": wait is not None and wait <= _SHORT_WAIT_S,
            "PARAM_FIELD": param not in ("", "None", "null", "model") and not param.isdecimal(),
            "MODEL": bool(model) and model in self.text,
        }
        return tuple(concept for concept, is_shown in shown.items() if is_shown)

    def _asks_for_more_than_the_limit(self) -> bool:
        if "requested" not in self.text.lower():
            return False
        counts = details.token_counts(self.error)
        return counts.get("tokens", 0) > counts.get("limit", 0) > 0 and "per" in self.text

    def _wait(self, cause: Cause) -> float | None:
        if self.header_wait is not None:
            return self.header_wait
        # "If you have just fixed this, try again in two minutes" is no reason to wait.
        if self.body_wait is not None and cause is not Cause.CREDENTIAL:
            return self.body_wait
        return waits.wait_until_reset(self.headers) if cause is Cause.RATE else None


class _Signs(NamedTuple):
    """All that the built-in tables are matched against. It is hashable, to key their cache."""

    message: str
    codes: tuple[str, ...]
    quoted_codes: tuple[str, ...]
    classes: tuple[str, ...]
    stated_status: int
    inner_status: int
    implied: tuple[str, ...]
    is_page: bool
    is_over_the_whole_limit: bool
    wait_is_from_wording: bool

    @property
    def read_as(self) -> int:
        """With no status, an error reads as it would with a 400, short of the last resort."""
        return 400 if self.inner_status == _NO_STATUS else self.inner_status

    def best_match(self) -> tuple[_Match, str]:
        """With the text that it was found in."""
        inner_start = inner_error(self.message)[1]
        statuses = {self.stated_status, self.inner_status, self.read_as}
        texts = dict.fromkeys([self.message, self.message[inner_start:]])
        if decisive := self.first_rule(codes.DECISIVE, statuses, texts):
            return decisive
        found = self._meanings(inner_start)
        match, text = next(found)
        return self._weigh(match, found), text

    def first_rule(
        self, rules: Sequence[Rule], statuses: set[int], texts: Collection[str]
    ) -> tuple[_Match, str] | None:
        quoted = [code for code in self.quoted_codes if code in self.message]
        stated = {*map(code_key, self.codes)}
        if any("PerDay" in code for code in self.codes):
            stated.add(code_key(codes.DAILY_QUOTA))
        every = {*stated, *map(code_key, [*quoted, *self.classes])}
        if self.is_over_the_whole_limit:
            every.add(code_key(codes.OVER_THE_WHOLE_LIMIT))
        for rule in rules:
            for text in texts:
                for span in matches(rule, statuses, every, text):
                    return self._match_of_rule(rule, span, stated, text), text
        return None

    def _meanings(self, inner_start: int) -> Iterator[tuple[_Match, str]]:
        """Every meaning that applies, the most telling first."""
        message = self.message
        # A code that we have never seen is usually made of words that we have.
        spelled = "".join(f"{code} | " for code in _telling(self.codes))
        text = " | ".join((message, *_telling(self.classes)))
        everything = read_concepts(spelled + text)
        advice = [range(*found.span()) for found in _ADVICE.finditer(spelled + message)]
        complaint = _without_advice(everything, advice, meanings.TELLING_ADVICE)
        advised = _without_advice(everything, advice, everything.keys() - meanings.UPSELL)
        inner = _from(complaint, len(spelled) + inner_start) if inner_start else complaint
        implied = dict.fromkeys(self.implied, _NOWHERE)
        for table, views in (
            (meanings.MEANINGS, [inner, complaint, advised]),
            (meanings.HINTS, [inner, complaint]),
        ):
            for index, view in enumerate(views):
                if view in views[:index]:
                    continue
                mentions = implied | view
                for meaning in table:
                    if meaning.subjects.isdisjoint(mentions):
                        continue
                    if self._is_ruled_out(meaning, in_wrapper=bool(index and inner_start)):
                        continue
                    for span in islice(meaning.spans(self.read_as, mentions), 1):
                        match = self._match_of_meaning(meaning, span, len(spelled))
                        yield match._replace(weak=table is meanings.HINTS or index == 2), text
        yield self.by_status(inner or complaint), text

    def _is_ruled_out(self, meaning: Meaning, *, in_wrapper: bool) -> bool:
        if meaning.reason.cause is Cause.REQUEST:
            # A web server or a firewall wrote a page, and it has not read the request.
            return self.is_page
        # "The upstream failed" is what a relay says of any error, and the inner status says which.
        is_refusal = self.inner_status != self.stated_status and self.inner_status < 500
        return in_wrapper and is_refusal and meaning.reason.cause is Cause.OUTAGE

    def _match_of_meaning(self, meaning: Meaning, span: tuple[int, int], offset: int) -> _Match:
        """`offset` is where the message begins, after the codes."""
        match, (start, end) = _Match(meaning.name, meaning.reason, meaning.scope, "field"), span
        if end > offset:
            return match._replace(basis="wording", span=(max(start - offset, 0), end - offset))
        if end == 0 and self.wait_is_from_wording:
            return match._replace(basis="wording")
        return match

    def _match_of_rule(
        self, rule: Rule, span: tuple[int, int] | None, stated: set[str], text: str
    ) -> _Match:
        if not rule.codes:
            return _Match(rule.name, rule.reason, rule.scope, "wording" if span else "field", span)
        if not stated.isdisjoint(wanted := {code_key(str(code)) for code in rule.codes}):
            return _Match(rule.name, rule.reason, rule.scope, "field")
        quoted = next(
            (code for code in self.quoted_codes + self.classes if code_key(code) in wanted), ""
        )
        if quoted and (start := text.find(quoted)) >= 0:
            span = start, start + len(quoted)
        return _Match(rule.name, rule.reason, rule.scope, "wording", span)

    def _weigh(self, match: _Match, later: Iterator[tuple[_Match, str]]) -> _Match:
        """Wording is a guess if it overrules the status weakly, or if other words disagree."""
        if match.basis != "wording":
            return match
        cause, by_status = match.reason.cause, self._reason_of_status()
        # Words that only repeat the status, such as "rate limit" in a 429, do not conflict.
        has_rival = any(
            rival.reason.cause is not cause and (rival.reason is not by_status or not rival.span)
            for rival, _ in islice(later, _MAX_RIVALS)
            if (rival.span or rival.basis == "field") and (match.weak or not rival.weak)
        )
        is_guess = has_rival or (match.weak and cause is not by_status.cause)
        return match._replace(basis="conflict") if is_guess else match

    def _reason_of_status(self) -> Reason:
        return codes.BY_STATUS.get(self.inner_status, Reason.SERVER_ERROR)

    def by_status(self, complaint: Mentions) -> _Match:
        reason, status = self._reason_of_status(), self.inner_status
        name = f"status-{status}" if status in codes.BY_STATUS else "unrecognised"
        names_the_request = not meanings.ABOUT_THE_REQUEST.isdisjoint(complaint)
        if reason is Reason.BAD_REQUEST and not names_the_request:
            if complaint.keys() - meanings.SAYS_NOTHING:
                return _Match("names-no-request", Reason.SERVER_ERROR, None, "conflict")
        elif name == "unrecognised" and 400 < status < 500 and names_the_request:
            if any(_STATUS_OF_CODE.get(code_key(code)) == 400 for code in self.codes):
                return _Match("names-the-request", Reason.BAD_REQUEST, None, "status")
        return _Match(name, reason, None, "status")


# During an incident, a provider sends the same message to every call.
_built_in_match = lru_cache(_MAX_CACHED_MESSAGES)(_Signs.best_match)


@lru_cache(_MAX_CACHED_MESSAGES)
def _read_message(text: str, is_page: bool) -> tuple[str, tuple[str, ...], float | None]:
    """The text without its relays' wrapping, the exception classes in that, and its wait."""
    unwrapped = [unwrap(message) for message in text.split(" | ")]
    text = " | ".join(message for message, _ in unwrapped)[: _MAX_PAGE_TEXT if is_page else None]
    classes = tuple(name for _, names in unwrapped for name in names)
    return text, classes, waits.wait_in_message(text)


def _status_within(outer: int, number: int | None, names: Sequence[str]) -> int:
    """A 200 or a 5xx says less than a status or a class of error inside it."""
    if outer != _NO_STATUS and outer < 500:
        return outer
    if number and number != 500:
        return number
    named = {_STATUS_OF_CODE.get(code_key(name)) for name in names} if outer <= 500 else ()
    return next((status for status in codes.STATUS_OF_CODE if status in named), number or outer)


def _without_advice(mentions: Mentions, advice: list[range], kept: set[str]) -> Mentions:
    """Of what stands in advice, only the `kept` concepts remain."""
    left = {
        concept: [it for it in found if concept in kept or not any(it.start in a for a in advice)]
        for concept, found in mentions.items()
    }
    return {concept: found for concept, found in left.items() if found}


def _from(mentions: Mentions, start: int) -> Mentions:
    left = {name: [it for it in found if it.start >= start] for name, found in mentions.items()}
    return {concept: found for concept, found in left.items() if found}


def _without(text: str, pieces: Sequence[str]) -> str:
    for piece in pieces:
        text = text.replace(piece, "'-'")
    return text


def _telling(names: Sequence[str]) -> Iterator[str]:
    """The codes that may say more than a status does."""
    for name in dict.fromkeys(names):
        if code_key(name) not in _STATUS_OF_CODE and name != "error" and not name.isdecimal():
            yield name.replace(".", " ").replace("-", " ")


def _holds_an_error(error: ErrorBody) -> bool:
    numbered = any(
        code.lstrip("-").isdecimal() and code not in ("0", "200") for code in error.codes
    )
    named = any(_FAILURE_CODE.search(code) for code in error.codes)
    return error.is_json and (error.names_an_error or numbered or named)


def _unusable(reading: Reading, body: bytes, rules: Sequence[Rule]) -> Diagnosis:
    """A 200 with neither a result nor an error. Its text may be a completion, so none is kept."""
    error = reading.error
    if error.is_page:
        title = _TITLE.search(body, 0, 8192)
        said = "a web page came in place of an answer"
        said += f": {scrub_emails(scrub(title[1].decode(errors='replace')))}" if title else ""
    elif error.is_json:
        said = "the answer holds no result"
    else:
        said = (
            f"the answer is not JSON ({len(body)} bytes)" if body.strip() else "the answer is empty"
        )
    detail = f"status {reading.status}, but {said}"
    # Some servers do send a short error in this way.
    if not error.is_page and error.text and len(body) < _MAX_BARE_ERROR:
        match = reading.decide(rules)
        if match.basis != "status" and not match.weak and match.reason.cause is not Cause.REQUEST:
            return reading.diagnosis(match, f"{detail}, and reads like an error")
    unusable = _Match("unusable-answer", Reason.UNUSABLE_RESPONSE, None, "field")
    return reading.diagnosis(unusable, detail)
