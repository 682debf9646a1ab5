"""The one rule, against a model that keeps every call."""

import msgspec
from hypothesis import given, settings
from hypothesis import strategies as st

from tellwhy._internal import ConnectionFailure, RequestRecord
from tellwhy_services.streaks import (
    Activities,
    Activity,
    Streak,
    StreakFailure,
    account_streak,
    connection_streak,
)

KINDS = {
    "own success": {"own_key": True},
    "shared success": {},
    "list of models": {"own_key": True, "inference": False},
    "hang-up": {"own_key": True, "cancelled": True, "unanswered_s": 4.9},
    "cap": {"own_key": True, "code": "allowance_exhausted", "cause": "quota", "reason": "key_cap"},
    "typo": {"code": "bad_request", "cause": "request", "reason": "unknown_model"},
    "unpaid": {"code": "subscription_inactive", "reason": "subscription_past_due"},
}
CALLS = st.tuples(st.sampled_from(sorted(KINDS)), st.integers(1, 60), st.integers(0, 20))


def record(number, kind, began, duration_s=0, **more):
    fields = {"account_id": "a", "connection": "main"} | KINDS.get(kind, {}) | more
    return RequestRecord(f"r{number}", began, duration_s, **fields)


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


def of_account(activities, announced_since=None):
    main = connection_streak(activities["connection", "main"], 900)
    return account_streak(activities["account", "a"], {"main": main}, announced_since)


@settings(max_examples=200)
@given(st.lists(CALLS, max_size=30), st.randoms(use_true_random=False), st.integers(1, 5))
def test_any_order_of_starts_ends_and_batches_gives_what_the_model_gives(calls, chance, replicas):
    def cleared_until(*kinds):
        return max((began for kind, began, _ in calls if kind in kinds), default=0)

    by_any, by_own = cleared_until("own success", "shared success"), cleared_until("own success")
    left = [
        (began + duration_s, kind)
        for kind, began, duration_s in calls
        if "code" in KINDS[kind] and began + duration_s >= (by_own if kind == "cap" else by_any)
    ]
    records = [record(number, *call) for number, call in enumerate(calls)]
    chance.shuffle(records)

    activities = merged(*(records[start::replicas] for start in range(replicas)))

    streak, lasting = of_account(activities), any(kind != "typo" for _, kind in left)
    assert (streak.failures, streak.since) == (len(left), min(left)[0] if left else None)
    assert streak.counts == activities["account", "a"].may_count == (lasting or len(left) >= 3)
    assert (streak.worst is not None and streak.worst.lasting) == lasting
    shown = [at for at, kind in left if kind != "typo" or not lasting]
    assert (streak.worst and streak.worst.at) == max(shown, default=None)


@settings(max_examples=60)
@given(st.lists(st.integers(1, 5000), min_size=40, max_size=120), st.integers(0, 5001))
def test_a_long_streak_stays_small_and_never_errs_on_whether_it_counts(times, success_began):
    streak = Streak()
    for at in times:
        streak.add_failure(StreakFailure(at))
    assert (streak.failures, streak.since) == (len(times), min(times))
    assert len(streak.bursts) <= 32

    streak.add_success(success_began, 6000)

    left = [at for at in times if at >= success_began]
    assert min(streak.failures, 3) == min(len(left), 3)
    assert not left or success_began <= streak.since <= min(left)


def test_a_busy_account_whose_every_success_overlaps_a_failure_is_not_dark():
    calls = [record(n, "typo" if n % 5 == 0 else "shared success", n, 30) for n in range(1, 2000)]
    streak = of_account(merged(*([one] for one in calls)))
    assert streak.failures > 3
    assert not streak.is_dark(2030, 900)


def test_the_worst_is_what_cannot_pass_and_a_later_typo_does_not_hide_it():
    capped = of_account(merged([record(1, "cap", 50), record(2, "typo", 60)]))
    clumsy = of_account(merged([record(n, "typo", n) for n in range(1, 9)]))
    assert capped.severity() > clumsy.severity()
    assert capped.worst.code == "allowance_exhausted"


def test_a_dead_shared_key_is_not_cleared_by_a_success_on_an_own_key():
    def failed(reason):
        tried = (ConnectionFailure("main", reason),)
        return record(1, "", 1, code="upstream_unavailable", connection_failures=tried)

    def failures(*records):
        return connection_streak(merged(records)["connection", "main"], 900).failures

    own, shared = record(2, "own success", 2), record(3, "shared success", 3)
    assert failures(failed("bad_key"), own) == 1
    assert failures(failed("bad_key"), shared) == failures(failed("server_error"), own) == 0
    assert failures(failed("server_error"), record(4, "shared success", 4, service="theirs")) == 1


def test_one_spent_model_darkens_a_connection_only_if_it_serves_nobody():
    tried = (ConnectionFailure("main", "daily_cap", "big-model"),)
    calls = [
        record(n, "", n, code="upstream_unavailable", connection_failures=tried) for n in (1, 2, 3)
    ]
    streaks = [connection_streak(merged(calls[:n])["connection", "main"], 900) for n in (1, 2, 3)]
    assert [streak.counts for streak in streaks] == [False, False, True]


def test_giving_up_counts_against_an_account_only_while_the_connection_serves_nobody():
    def hang(number, account_id):
        return record(number, "", number, 5, account_id=account_id, cancelled=True, unanswered_s=5)

    served = record(9, "shared success", 20, account_id="b")
    three = [hang(1, "a"), hang(2, "b"), hang(3, "c")]
    assert not of_account(merged(three[:2])).counts
    assert of_account(merged(three)).counts
    assert not of_account(merged([hang(n, "a") for n in range(1, 9)], [served])).counts
    # Someone else's success is no recovery for an account that was announced as dark.
    assert of_account(merged(three, [served]), announced_since=6).counts
    assert not of_account(merged(three, [record(9, "shared success", 20)]), 6).failures


def test_a_connection_that_is_seldom_tried_is_timed_from_when_its_failures_began_to_count():
    tried = (ConnectionFailure("backup", "unreachable"),)
    records = [record(at, "", at, connection_failures=tried) for at in (1, 3600, 7200, 10_800)]
    streak = connection_streak(merged(records)["connection", "backup"], 900)
    assert (streak.since, streak.failures) == (7200, 4)
