"""An account's rate, counted in this process, among workers and through Redis."""

import asyncio
import multiprocessing
from functools import partial

import pytest

from tellwhy_services.gateway import rate_limit
from tellwhy_services.gateway.rate_limit import LocalLimit, RateLimit, SharedLimit
from tellwhy_services.settings import load_settings
from tellwhy_services.settings.gateway import Rate

HOUR = 3600


@pytest.mark.parametrize("place", ["process", "workers", "redis"])
def test_each_account_is_counted_at_its_own_rate(place, request, tmp_path):
    top = f'redis_url = "{request.getfixturevalue("redis").url}"' if place == "redis" else ""
    (path := tmp_path / "tellwhy.toml").write_text(top)
    settings = load_settings(path)
    shared = SharedLimit() if place == "workers" else None

    async def check():
        first = RateLimit(settings, shared)
        second = first if place == "process" else RateLimit(settings, shared)

        async def served(account, rate):
            waits = [await one.wait_for(account, rate) for one in (first, second) * 5]
            return waits.count(None), waits[-1]

        assert await served("default", Rate(3, HOUR)) == (3, pytest.approx(HOUR / 3, abs=60))
        assert await served("slow", Rate(1, HOUR)) == (1, pytest.approx(HOUR, abs=60))
        assert await served("fast", Rate(8, HOUR)) == (8, pytest.approx(HOUR / 8, abs=60))
        assert await served("slow", Rate(1000, 0.5)) == (10, None)

    asyncio.run(check())


def test_the_burst_comes_back_at_the_stated_rate(monkeypatch):
    now = 1e6
    monkeypatch.setattr(rate_limit.time, "monotonic", lambda: now)
    wait_for = partial(LocalLimit().wait_for, rate=Rate(4, 8))
    assert [wait_for("a") for _ in range(5)] == [None] * 4 + [2]
    now += 2
    assert [wait_for("a") for _ in range(2)] == [None, 2]
    now += 1000
    assert [wait_for("a") for _ in range(5)] == [None] * 4 + [2]


def test_a_flood_of_keys_does_not_free_a_throttled_account(monkeypatch):
    monkeypatch.setattr(rate_limit, "_BUCKETS", 1 << 11)
    wait_for = partial(LocalLimit().wait_for, rate=Rate(2, HOUR))
    assert [wait_for("busy") for _ in range(2)] == [None, None]
    assert not any(wait_for(f"made up {n}") for n in range(40_000))
    assert wait_for("busy")


def test_another_process_counts_in_the_same_table():
    wait_for = partial(SharedLimit().wait_for, rate=Rate(1, HOUR))
    worker = multiprocessing.get_context("spawn").Process(target=wait_for, args=("a",))
    worker.start()
    worker.join()
    assert (bool(wait_for("a")), wait_for("b")) == (True, None)
