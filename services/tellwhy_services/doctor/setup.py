"""The checks of the config, the store, Redis, the inspector and the sinks."""

import asyncio
from collections.abc import Iterator

from tellwhy import describe_failure
from tellwhy_services.delivery.opening import open_sink
from tellwhy_services.delivery.sink import SinkError
from tellwhy_services.doctor.check import CheckResult, State
from tellwhy_services.errors import TellwhyError
from tellwhy_services.gateway.callers import unusable_keys
from tellwhy_services.gateway.rate_limit import redis_limit
from tellwhy_services.inspector.access import Access
from tellwhy_services.settings import Settings
from tellwhy_services.store import open_store
from tellwhy_services.store.accounts import SERVED, Accounts
from tellwhy_services.store.database import take_numbers
from tellwhy_services.store.encryption import secret_problem


def check_config(settings: Settings) -> Iterator[CheckResult]:
    product = settings.product
    if _is_only_inspector(settings):
        yield CheckResult("config", State.OK, "it is valid for `tellwhy serve --only inspector`")
    elif not settings.connections:
        advice = (
            "Add a [[connections]] table with a name and a base_url. "
            "To run no gateway, have an [inspector] table and no [gateway] table."
        )
        yield CheckResult("config", State.FAULT, "the gateway has no upstream", advice)
    elif not (product.dashboard_url and product.support_url):
        advice = "Set dashboard_url and support_url under [product]."
        yield CheckResult("config", State.WARNING, "some sentences will have no link", advice)
    else:
        yield CheckResult("config", State.OK, "it is valid")


def check_store(settings: Settings) -> Iterator[CheckResult]:
    try:
        with open_store(settings) as store:
            with store.write() as db:
                take_numbers(db, "accounts", 0)
            accounts = Accounts(store, settings).all()
            unshared = secret_problem(store)
    except TellwhyError as error:
        yield CheckResult("store", State.FAULT, str(error))
        return
    yield CheckResult("store", State.OK, f"{store.place} can be written")
    if unshared:
        advice = "Until then, `tellwhy accounts` cannot store an upstream key from this shell."
        yield CheckResult("secret", State.WARNING, unshared, advice)
    forwards_keys = any(connection.forward_keys for connection in settings.connections)
    unclaimed = sum(one.is_unclaimed and one.status in SERVED for one in accounts)
    if unclaimed and settings.connections and not forwards_keys:
        found = f"made for forwarded keys, and refused now that no connection forwards: {unclaimed}"
        advice = "Import those that are still customers under their names, and remove the rest."
        yield CheckResult("forwarded accounts", State.FAULT, found, advice)
    if problems := unusable_keys(accounts, settings):
        yield from (CheckResult("accounts", State.FAULT, problem) for problem in problems)
    elif accounts:
        yield CheckResult("accounts", State.OK, f"{len(accounts)} in all")
    elif forwards_keys:
        yield CheckResult(
            "accounts", State.OK, "there are none yet; each is made when its key first works"
        )
    elif not _is_only_inspector(settings):
        advice = "Run: tellwhy accounts add NAME, or tellwhy accounts import FILE"
        yield CheckResult("accounts", State.WARNING, "there are none", advice)


def _is_only_inspector(settings: Settings) -> bool:
    tables = settings.model_fields_set & {"gateway", "inspector"}
    return not settings.connections and tables == {"inspector"}


def check_redis(settings: Settings) -> Iterator[CheckResult]:
    async def count_one() -> None:
        if limit := redis_limit(settings):
            await limit.wait_for("doctor", settings.gateway.rate_limit)

    if settings.redis_url or settings.redis_url_env:
        try:
            asyncio.run(count_one())
        except Exception as error:
            advice = None if isinstance(error, TellwhyError) else "Check redis_url, and the server."
            yield CheckResult("redis", State.FAULT, describe_failure(error, max_length=300), advice)
        else:
            yield CheckResult("redis", State.OK, "it counts requests")


def check_inspector(settings: Settings) -> Iterator[CheckResult]:
    try:
        Access(settings.inspector)
    except TellwhyError as error:
        yield CheckResult("inspector", State.FAULT, str(error))


def check_sinks(settings: Settings) -> Iterator[CheckResult]:
    for section in settings.analytics.sinks:
        name = f"sink {section.id}"
        try:
            with open_sink(settings, section) as sink:
                yield CheckResult(name, State.OK, sink.probe())
        except TellwhyError as error:
            yield CheckResult(name, State.FAULT, str(error))
        except SinkError as fault:
            yield CheckResult(name, State.FAULT, fault.problem, fault.advice)
