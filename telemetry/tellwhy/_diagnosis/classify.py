"""From an error to its diagnosis: structured fields first, wording second, status last."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Literal, NamedTuple

from tellwhy._diagnosis import details, waits
from tellwhy._diagnosis.concepts import Meaning, Mention, Mentions, read_concepts
from tellwhy._diagnosis.error_body import ErrorBody, code_key, read_error_body
from tellwhy._diagnosis.headers import Headers, lower_names
from tellwhy._diagnosis.relays import is_relayed, unwrap
from tellwhy._diagnosis.request import SentRequest
from tellwhy._diagnosis.result import Diagnosis
from tellwhy._diagnosis.rule import Rule, matches
from tellwhy._diagnosis.tables import codes, wording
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
# After its title and heading, a page goes on to menus and advice.
_MAX_PAGE_TEXT = 200
_ABOUT_THE_ACCOUNT = (401, 402, 403, 429)
_PLAIN_THROTTLE = re.compile(r"rate limit exceeded\.?", re.IGNORECASE)
_NOWHERE = [Mention(-1e6, -1e6, 0, 0)]
_FAILURE_CODE = re.compile(r"error|failed|insufficient_", re.IGNORECASE)
_TITLE = re.compile(rb"<title>([^<]{1,200})</title>", re.IGNORECASE)
_STATUS_OF_CODE = {
    code_key(code): status for status, listed in codes.STATUS_OF_CODE.items() for code in listed
}


class _Match(NamedTuple):
    """`span` is where the message says it, if it does."""

    rule: str
    reason: Reason
    scope: Scope | None
    basis: Literal["field", "wording", "status"]
    span: tuple[int, int] | None = None


def classify(
    status: int, body: bytes, headers: Headers | None, rules: Sequence[Rule], request: bytes | None
) -> Diagnosis:
    """What a response means that is already known not to be a success."""
    return classify_error(status, read_error_body(body), headers, rules, SentRequest(request), body)


def classify_error(
    status: int,
    error: ErrorBody,
    headers: Headers | None,
    rules: Sequence[Rule],
    sent: SentRequest,
    body: bytes = b"",
) -> Diagnosis:
    found = lower_names(headers)
    if error_type := found.get("x-amzn-errortype"):
        error.codes.append(error_type.partition(":")[0][:80])
    evidence = _Evidence(status, error, found, sent)
    if 200 <= status < 300 and not _holds_an_error(error):
        return _unusable(evidence, body, rules)
    match = evidence.decide(rules)
    location = found.get("location") if 300 <= status < 400 else None
    said = details.redirect(location) if location else details.detail(error, sent, status)
    diagnosis = evidence.diagnosis(match, said)
    if match.reason.cause is not Cause.REQUEST:
        return diagnosis
    facts = details.safe_facts(match.reason, error, sent)
    return replace(diagnosis, facts=facts, quote=details.quote(error, sent))


class _Evidence:
    """One error, laid out for the tables."""

    def __init__(
        self, status: int, error: ErrorBody, headers: Mapping[str, str], sent: SentRequest
    ) -> None:
        self.status, self.error, self.headers, self.sent = status, error, headers, sent
        unwrapped = [unwrap(message) for message in error.text.split(" | ")]
        self.classes = [name for _, names in unwrapped for name in names]
        self.quoted_codes = error.quoted_codes + self.classes
        self.text = " | ".join(message for message, _ in unwrapped)
        if error.is_page:
            self.text = self.text[:_MAX_PAGE_TEXT]
        self.field_wait = waits.wait_in_fields(error, headers)
        self.body_wait = self.field_wait
        if self.body_wait is None:
            self.body_wait = waits.wait_in_message(self.text)
        self.header_wait = waits.wait_in_headers(headers)
        # A 200 or a relay's 5xx says less than a status or a class of error inside it.
        self.stated_status = self._inner_status(error.status, error.codes)
        self.inner_status = self.stated_status
        if self.stated_status == 200 or self.stated_status >= 500:
            self.inner_status = self._inner_status(
                error.quoted_status or error.status, error.codes + self.quoted_codes
            )

    def decide(self, own_rules: Sequence[Rule]) -> _Match:
        """The first match that does not rest on the caller's own words."""
        repeated: list[str] = []
        about_the_account = self.stated_status in _ABOUT_THE_ACCOUNT
        for _ in range(_MAX_READINGS):
            match, text = next(self._matches(own_rules, repeated), (None, ""))
            if match is None:
                break
            if match.span is None or match.reason.cause is Cause.REQUEST:
                return match
            span = self.sent.repeated(text, match.span, about_the_account=about_the_account)
            if span is None:
                return match
            repeated.append(text[slice(*span)].strip())
        return self._by_status()

    def diagnosis(self, match: _Match, said: str) -> Diagnosis:
        reason = match.reason
        return Diagnosis(
            reason.cause,
            reason,
            match.scope or reason.scope,
            self._wait(reason.cause),
            one_line(f"status {self.status}: {said}", details.MAX_DETAIL),
            match.rule,
            basis=match.basis,
            relayed=is_relayed(self.error, self.headers),
            only_wording=match.basis == "wording" and not self._is_stated(reason.cause),
        )

    def _inner_status(self, number: int | None, names: Sequence[str]) -> int:
        outer = 200 if 200 <= self.status < 300 else self.status
        if outer != 200 and outer < 500:
            return outer
        if number and number != 500:
            return number
        named = {_STATUS_OF_CODE.get(code_key(name)) for name in names} if outer <= 500 else ()
        return next((status for status in codes.STATUS_OF_CODE if status in named), number or outer)

    def _matches(
        self, own_rules: Sequence[Rule], left_out: Sequence[str]
    ) -> Iterator[tuple[_Match, str]]:
        """Everything that applies, the most telling first, with the text that it was found in."""
        # A model's name can be any words.
        message = _without(self.text, [*filter(None, [self.sent.model]), *left_out])
        quoted = [code for code in self.error.quoted_codes if code in message] + self.classes
        stated = {*map(code_key, self.error.codes)}
        if any("PerDay" in code for code in self.error.codes):
            stated.add(code_key(codes.DAILY_QUOTA))
        every = {*stated, *map(code_key, quoted)}
        if self._asks_for_more_than_the_limit():
            every.add(code_key(codes.OVER_THE_WHOLE_LIMIT))
        # An operator writes a rule from the detail, which has the outer status and the wrapping.
        as_detailed = _without(self.error.text, left_out) if own_rules else ""
        for rules, statuses, text in (
            (own_rules, {self.status, self.inner_status}, as_detailed),
            (codes.DECISIVE, {self.inner_status}, message),
        ):
            for rule in rules:
                for span in matches(rule, statuses, every, text):
                    yield self._match_of_rule(rule, span, stated, text), text
        yield from self._meanings(message)

    def _meanings(self, message: str) -> Iterator[tuple[_Match, str]]:
        # A code that we have never seen is usually made of words that we have.
        spelled = "".join(f"{code} | " for code in _telling(self.error.codes))
        text = " | ".join((message, *_telling(self.classes)))
        mentions = self._unspoken() | read_concepts(spelled + text)
        for meaning in _meanings_of(mentions):
            # A web server or a firewall wrote a page, and it has not read the request.
            if self.error.is_page and meaning.reason.cause is Cause.REQUEST:
                continue
            for start, end in meaning.spans(self.inner_status, mentions):
                match = _Match(meaning.name, meaning.reason, meaning.scope, "field")
                if end > len(spelled):
                    span = max(start - len(spelled), 0), end - len(spelled)
                    match = match._replace(basis="wording", span=span)
                elif end == 0 and self._longest_wait() not in (self.field_wait, self.header_wait):
                    match = match._replace(basis="wording")
                yield match, text

    def _match_of_rule(
        self, rule: Rule, span: tuple[int, int] | None, stated: set[str], text: str
    ) -> _Match:
        if not rule.codes:
            return _Match(rule.name, rule.reason, rule.scope, "wording" if span else "field", span)
        if not stated.isdisjoint(wanted := {code_key(str(code)) for code in rule.codes}):
            return _Match(rule.name, rule.reason, rule.scope, "field")
        quoted = next((code for code in self.quoted_codes if code_key(code) in wanted), "")
        if quoted and (start := text.find(quoted)) >= 0:
            span = start, start + len(quoted)
        return _Match(rule.name, rule.reason, rule.scope, "wording", span)

    def _longest_wait(self) -> float | None:
        """Of those that say how long the limit lasts."""
        waited = [] if self.body_wait is None else [self.body_wait]
        # Servers put a Retry-After on a 402 or a 503 out of habit, and an hour is a usual default.
        if self.header_wait is not None and self.inner_status == 429:
            if self.header_wait != _LONG_WAIT_S and not _PLAIN_THROTTLE.fullmatch(self.text):
                waited.append(self.header_wait)
        return max(waited, default=None)

    def _unspoken(self) -> Mentions:
        """Concepts that the fields and the request show, and no words."""
        wait, model = self._longest_wait(), self.sent.model
        # one-api puts its upstream's status in `param`.
        param = self.error.fields.get("param", "")
        shown = {
            "LONG_WAIT": wait is not None and wait >= _LONG_WAIT_S,
            "SHORT_WAIT": wait is not None and wait <= _SHORT_WAIT_S,
            "PARAM_FIELD": param not in ("", "None", "null", "model") and not param.isdecimal(),
            "MODEL": bool(model) and model in self.text,
        }
        return {concept: _NOWHERE for concept, is_shown in shown.items() if is_shown}

    def _asks_for_more_than_the_limit(self) -> bool:
        if "requested" not in self.text.lower():
            return False
        counts = details.token_counts(self.error)
        return counts.get("tokens", 0) > counts.get("limit", 0) > 0 and "per" in self.text

    def _by_status(self) -> _Match:
        reason = codes.BY_STATUS.get(self.inner_status)
        if reason is None and self.status < 500 and self.status != 200:
            # An unusual 4xx is the request's fault only if its type says so.
            if any(_STATUS_OF_CODE.get(code_key(code)) == 400 for code in self.error.codes):
                return _Match("class-request", Reason.BAD_REQUEST, None, "status")
        name = f"status-{self.inner_status}" if reason else "unrecognised"
        reason = reason or Reason.SERVER_ERROR
        # A status that only a message gives could be the caller's words.
        is_quoted = self.inner_status != self.stated_status and not self._is_stated(reason.cause)
        return _Match(name, reason, None, "wording" if is_quoted else "status")

    def _is_stated(self, cause: Cause) -> bool:
        """Whether the status or a structured code gives this cause, with no word of a message."""
        statuses = [self.stated_status]
        statuses += filter(None, (_STATUS_OF_CODE.get(code_key(it)) for it in self.error.codes))
        if any(codes.BY_STATUS.get(it, Reason.SERVER_ERROR).cause is cause for it in statuses):
            return True
        mentions = read_concepts(" | ".join(_telling(self.error.codes)))
        return any(
            meaning.reason.cause is cause
            and next(meaning.spans(self.stated_status, mentions), None)
            for meaning in _meanings_of(mentions)
        )

    def _wait(self, cause: Cause) -> float | None:
        if self.header_wait is not None:
            return self.header_wait
        # "If you have just fixed this, try again in two minutes" is no reason to wait.
        if self.body_wait is not None and cause is not Cause.CREDENTIAL:
            return self.body_wait
        return waits.wait_until_reset(self.headers) if cause is Cause.RATE else None


def _meanings_of(mentions: Mentions) -> list[Meaning]:
    """The rows that are worth trying, in their order."""
    concepts = set(mentions)
    return [it for it in wording.MEANINGS if not concepts.isdisjoint(it.subjects)]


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


def _unusable(evidence: _Evidence, body: bytes, rules: Sequence[Rule]) -> Diagnosis:
    """A 200 with neither a result nor an error. Its text may be a completion, so none is kept."""
    error = evidence.error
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
    # Some servers do send a short error in this way.
    if not error.is_page and error.text and len(body) < _MAX_BARE_ERROR:
        match = evidence.decide(rules)
        if match.basis != "status" and match.reason.cause is not Cause.REQUEST:
            return evidence.diagnosis(match, f"{said}, and reads like an error")
    return evidence.diagnosis(
        _Match("unusable-answer", Reason.UNUSABLE_RESPONSE, None, "field"), said
    )
