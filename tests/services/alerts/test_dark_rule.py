"""Who is dark, from records to the verdict of the rule."""

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tellwhy._internal import RequestRecord
from tellwhy_services.alerts.activity import Activities, Activity
from tellwhy_services.alerts.dark import joined, needs_watching, spells
from tellwhy_services.alerts.streaks import Streak, StreakFailure
from tests.support.calls import called, refused

MINUTE, HOUR, DAY = 60, 3600, 86_400
T = 100 * DAY
DOWN, OWN = "server_error", {"own_key": True}
EVERY_MINUTE = range(T, T + 20 * MINUTE, MINUTE)
SHOP = {"service": "shop", "route": "POST /api/chat"}


def merged(*batches):
    """As the store does it: each batch is added up alone, and merged into the stored JSON."""
    stored = Activities()
    for batch in batches:
        news = Activities()
        for one in batch:
            news.add(one)
        for subject, new in news.items():
            stored[subject].merge(new)
            text = msgspec.json.encode(stored[subject])
            stored[subject] = msgspec.json.decode(text, type=Activity)
    return stored


def dark(records, now):
    stored = merged(*([one] for one in records))
    found = spells(stored["account", "a"], stored, 15 * MINUTE)
    streak = joined(one for one in found if one.is_dark(now, 15 * MINUTE))
    assert needs_watching(stored["account", "a"]) or not streak
    return (streak.since - T, streak.failures) if streak else None


def failing_between(success):
    return [one for at in EVERY_MINUTE for one in (called(at, "a", DOWN, **SHOP), success(at + 1))]


def no_call(at, route, **more):
    return RequestRecord(f"{route}{at}", at, service="shop", route=route, account_id="a", **more)


def side_call(at):
    return refused(at, "unknown_route", inference=False, operation=None)


def attempts(at):
    return [called(at + wait, "a", DOWN) for wait in (0, 0.5, 1.5)]


def crashes():
    return [refused(at, "crash", operation=None, **SHOP) for at in EVERY_MINUTE]


CASES = {
    "chat fails between embeddings": (
        failing_between(lambda at: called(at, operation="embeddings", service="shop")),
        (0, 20),
    ),
    "chat fails between page loads": (
        failing_between(lambda at: no_call(at, "POST /api/feedback", inference=False)),
        (0, 20),
    ),
    "chat fails between chats": (failing_between(called), None),
    "a route fails before any call": (
        [*crashes(), no_call(T + HOUR, "GET /", inference=False)],
        (0, 20),
    ),
    "that route works again": ([*crashes(), called(T + HOUR, **SHOP)], None),
    "it gives up on every call": ([called(at, "a", "hang") for at in EVERY_MINUTE], (30, 20)),
    "it is merely impatient": ([called(at, "a", "hang", took=4.9) for at in EVERY_MINUTE], None),
    "three attempts meet a blip": (attempts(T), None),
    "three failures go on": ([called(T + n * 10 * MINUTE, "a", DOWN) for n in range(3)], (0, 3)),
    "an hourly job fails": ([called(T + n * HOUR, "a", DOWN) for n in range(3)], (0, 3)),
    "a daily job fails": (
        [one for n in (-2, -1, 0) for one in attempts(T + n * DAY)],
        (-2 * DAY, 9),
    ),
    "a typo last week, and two 503s": (
        [called(T - 7 * DAY, "a", "unknown_model"), *attempts(T)[:2]],
        None,
    ),
    "a stray this morning, and a blip": ([called(T - 3 * HOUR, "a", DOWN), *attempts(T)], None),
    "a blip yesterday, and one today": (attempts(T - DAY) + attempts(T), None),
    "a stray does not date an outage": (
        [called(at, "a", DOWN) for at in (T - DAY, *EVERY_MINUTE)],
        (0, 20),
    ),
    "a pause does not end an outage": (
        [called(at, "a", DOWN) for at in (*range(T - 3 * DAY, T - 3 * DAY + 1200, 60), T)],
        (-3 * DAY, 21),
    ),
    "one spent allowance": ([called(T, "a", "key_cap", **OWN)], (0, 1)),
    "a slow success began before it": (
        [called(T, "a", "key_cap", **OWN), called(T - 1, took=9, **OWN)],
        (0, 1),
    ),
    "served on the shared key": ([called(T, "a", "key_cap", **OWN), called(T + 1)], (0, 1)),
    "served on another key of its own": (
        [called(T, "a", "key_cap", key_id="1", **OWN), called(T + 1, key_id="12", **OWN)],
        (0, 1),
    ),
    "served on that key": ([called(T, "a", "key_cap", **OWN), called(T + 1, **OWN)], None),
    "a list of models is no success": (
        [called(T, "a", "key_cap", **OWN), called(T + 1, operation=None, inference=False, **OWN)],
        (0, 1),
    ),
    "paid, and served on any key": (
        [refused(T, "subscription_past_due", key_id="1"), called(T + 1, key_id="2", **OWN)],
        None,
    ),
    "a straggler after a rotation": (
        [refused(T, "rotated_key", key_id="old"), called(T + 1, key_id="new")],
        None,
    ),
    "something keeps the old key": (
        [refused(at, "rotated_key", key_id="old") for at in EVERY_MINUTE]
        + [called(T + HOUR, key_id="new")],
        (0, 20),
    ),
    "the shared key is dead": ([called(T, "a", "bad_key"), called(T + 1, "b", **OWN)], (0, 1)),
    "the shared key works again": ([called(T, "a", "bad_key"), called(T + 1, "b")], None),
    "side calls fail, and inference works": (
        [called(T - HOUR), *map(side_call, EVERY_MINUTE)],
        None,
    ),
    "side calls are all that it makes": (list(map(side_call, EVERY_MINUTE)), (0, 20)),
    "last week's file": (
        [called(T - 7 * DAY, "a", "key_cap", imported=True, **OWN)],
        (-7 * DAY, 1),
    ),
    "that file, and a live failure": (
        [called(T - 7 * DAY, "a", "key_cap", imported=True, **OWN), called(T, "a", "throttled")],
        None,
    ),
}


@pytest.mark.parametrize(("records", "since_and_failures"), CASES.values(), ids=CASES)
def test_who_is_dark(records, since_and_failures):
    assert dark(records, T + 3 * HOUR) == dark(records[::-1], T + 3 * HOUR) == since_and_failures


def test_a_lasting_failure_is_dark_once_it_is_old_enough():
    records = [called(T - DAY, "a", "unknown_model"), called(T, "a", "key_cap", **OWN)]
    assert [dark(records, T + wait) for wait in (899, 900)] == [None, (0, 1)]


def test_a_busy_account_whose_every_success_overlaps_a_failure_is_not_dark():
    records = [called(T + n, "a", None if n % 5 else DOWN, took=30) for n in range(1200)]
    assert dark(records, T + HOUR) is None


def test_any_number_of_routes_takes_bounded_room_and_hides_no_failure():
    records = [called(T, "a", "key_cap", **OWN)]
    records += [no_call(T + n, f"GET /{n}", inference=False) for n in range(200)]
    records += [
        refused(T + n, "crash", operation=None, inference=False, route=f"/{n}") for n in range(200)
    ]
    assert len(msgspec.json.encode(merged(records)["account", "a"])) < 10_000
    assert dark(records, T + HOUR) == (0, 1)


KINDS = {
    "own success": {"reason": None, **OWN},
    "shared success": {"reason": None},
    "embedding": {"reason": None, "operation": "embeddings", **OWN},
    "cap": {"reason": "key_cap", **OWN},
    "typo": {"reason": "unknown_model"},
}
CALLS = st.tuples(st.sampled_from(sorted(KINDS)), st.integers(1, 60), st.integers(0, 20))


@settings(max_examples=100, derandomize=True)
@given(st.lists(CALLS, max_size=16), st.randoms(use_true_random=False), st.integers(1, 5))
def test_any_order_and_any_batches_give_what_keeping_every_call_gives(calls, chance, replicas):
    def cleared_until(*kinds):
        return max((began for kind, began, _ in calls if kind in kinds), default=0)

    until = {
        "typo": cleared_until("own success", "shared success"),
        "cap": cleared_until("own success"),
    }
    left = [began + took for kind, began, took in calls if began + took >= until.get(kind, 1e9)]
    records = [called(began, took=took, **KINDS[kind]) for kind, began, took in calls]
    chance.shuffle(records)

    stored = merged(*(records[start::replicas] for start in range(replicas)))

    streak = joined(spells(stored["account", "a"], stored, 900))
    assert (streak.failures, streak.since) == (len(left), min(left, default=0))


@settings(max_examples=40, derandomize=True)
@given(st.lists(st.integers(1, 5000), min_size=20, max_size=80), st.integers(0, 5001))
def test_a_long_streak_stays_small_and_never_errs_on_whether_it_counts(times, success_began):
    streak = sum((Streak.of(StreakFailure(at)) for at in times), Streak())
    assert (streak.failures, streak.since, streak.until) == (len(times), min(times), max(times))
    assert len(streak.bursts) <= 16

    rest, left = streak.after(success_began), [at for at in times if at >= success_began]

    assert min(rest.failures, 3) == min(len(left), 3)
    assert not left or success_began <= rest.since <= min(left)
