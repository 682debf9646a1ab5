"""A failure that the gateway decides by itself, without calling an upstream."""

from collections.abc import Mapping

from tellwhy import Cause, Failure


class Refusal(Failure):
    """`reason` is for the record. It is finer than the code, and `advice` knows each one."""

    reason: str


def refusal(
    entry: str,
    detail: str,
    *,
    reason: str | None = None,
    cause: Cause | None = None,
    facts: Mapping[str, object] | None = None,
    retry_after: float | None = None,
) -> Refusal:
    refused = Refusal.from_catalogue(
        entry,
        facts,
        retry_after=retry_after,
        should_retry=False if entry == "upstream_refused" else None,
        cause=cause,
        detail=detail,
    )
    refused.reason = reason or entry
    return refused


def bad_request(entry: str, detail: str, **facts: object) -> Refusal:
    return refusal(entry, detail, cause=Cause.REQUEST, facts=facts)
