"""What opens, widens and resolves an incident, from records to the replay's list."""

from collections import defaultdict

import pytest
from msgspec.structs import replace

from tellwhy_services.alerts.counts import count_calls, new_minute
from tellwhy_services.alerts.replay import replay
from tests.support.calls import called, traffic

MINUTE, HOUR = 60, 3600
# Trouble begins here, a little after the start of a minute.
T = 1_800_000_000 + 17


def raised(records, until=T + 24 * HOUR):
    minutes = defaultdict(new_minute)
    for record in records:
        count_calls(record, minutes)
    return replay(sorted(minutes.items()), until, hold_s=600)


def around(trouble, *, lasts=10 * MINUTE, per_minute=30, before=20 * MINUTE, **usual):
    """Usual traffic, then traffic with `trouble`, and then usual traffic again."""
    calm = {"share": 0.005, **usual}
    return (
        traffic(T - before, T, per_minute, **calm)
        + traffic(T, T + lasts, per_minute, **calm | trouble)
        + traffic(T + lasts, T + lasts + 25 * MINUTE, per_minute, **calm)
    )


TROUBLES = {
    "errors": ({"share": 0.35}, {}, "errors", 3),
    "errors from the first minute": ({"share": 0.35}, {"before": 0, "per_minute": 60}, "errors", 3),
    "errors for one account": ({"share": 0.35}, {"accounts": 1, "per_minute": 60}, "errors", 3),
    "errors for two accounts": ({"share": 0.35}, {"accounts": 2, "per_minute": 60}, "errors", 3),
    "errors for no account": ({"share": 0.35}, {"accounts": 0, "per_minute": 60}, "errors", 3),
    "throttling": ({"share": 0.5, "reason": "throttled"}, {}, "errors", 3),
    "hangs": ({"share": 1, "reason": "hang", "took": 30}, {}, "errors", 3),
    "down at one call a minute": ({"share": 1}, {"per_minute": 1}, "errors", 5),
    "slow": ({"took": 4}, {}, "slow", 3),
    "slow without streams": ({"took": 4}, {"stream": False, "accounts": 0}, "slow", 3),
    "slow from the first minute": ({"took": 45}, {"before": 0}, "slow", 4),
    "retired": ({"share": 1, "reason": "unknown_model"}, {}, "model_gone", 3),
}


@pytest.mark.parametrize(("trouble", "usual", "kind", "minutes"), TROUBLES.values(), ids=TROUBLES)
def test_trouble_opens_one_incident_soon_and_it_resolves(trouble, usual, kind, minutes):
    (incident,) = raised(around(trouble, **usual))
    assert (incident.kind, incident.connection, incident.model) == (kind, "main", "big")
    assert abs(incident.started_at - T) <= 2 * MINUTE
    assert T < incident.opened_at <= T + minutes * MINUTE
    assert T + 18 * MINUTE < incident.resolved_at <= T + 35 * MINUTE
    assert [change for _, change in incident.timeline] == ["opened", "resolved"]


def by_one(reason=None, **more):
    return [called(T + n, "noisy", reason, **{"took": 0.5} | more) for n in range(15 * MINUTE)]


NOT_TROUBLE = {
    "bad requests": by_one("context_too_long"),
    "a spent cap": by_one("key_cap", own_key=True),
    "one account's errors": by_one("server_error"),
    "one account's burst": by_one("throttled"),
    "one account's slow calls": by_one(took=20),
    "a mistyped model that draws a 500": by_one("server_error", model="bgi"),
    "a model that everybody mistypes": traffic(
        T, T + 600, 60, share=1, reason="unknown_model", model="bgi"
    ),
    "everybody's huge prompts": traffic(T, T + 600, 60, took=9, input_tokens=300_000),
    "everybody's own key is refused": traffic(
        T, T + 600, 9, share=1, reason="bad_key", own_key=True
    ),
    "marked retries": [replace(one, attempt=1) for one in traffic(T, T + 600, 9, share=1)],
    "a blip": traffic(T, T + 20, 3000, share=1),
    "a blip across two minutes": traffic(T + 35, T + 55, 3000, share=1),
    "a slow blip": traffic(T, T + 20, 300, took=5),
}


@pytest.mark.parametrize("records", NOT_TROUBLE.values(), ids=NOT_TROUBLE)
def test_a_customers_own_doing_and_a_blip_open_none(records):
    assert raised(around({}, per_minute=6) + records) == []


def test_three_timeouts_of_the_only_account_open_none():
    assert raised([called(T + n * 31, "a", "hang") for n in range(3)]) == []
    hangs = [called(T + n * 61, "account-0", "hang", took=60) for n in range(3)]
    assert raised(traffic(T - 2 * HOUR, T, 2, accounts=1) + hangs) == []


def test_a_model_that_has_served_its_only_user_opens_one():
    rare = traffic(T - 600, T, 2, accounts=1, model="rare")
    rare += traffic(T, T + 600, 2, accounts=1, model="rare", share=1)
    assert [one.model for one in raised(around({}) + rare)] == ["rare"]


def test_a_model_that_usually_fails_a_little_is_judged_against_that():
    assert raised(around({}, share=0.06, before=3 * HOUR)) == []


@pytest.mark.parametrize(("before", "usual"), [(0, None), (HOUR, pytest.approx(0, abs=0.03))])
def test_the_trouble_itself_is_not_shown_as_usual(before, usual):
    (incident,) = raised(around({"share": 1}, before=before))
    assert (incident.usual_share, incident.usual_failure_share) == (usual, usual)


def test_the_harm_is_counted_for_each_account():
    records = around({"share": 0.4}, share=0)
    (incident,) = raised(records)
    failed = [one.account_id for one in records if one.code]
    assert {name: n for name, (n, _) in incident.harm.accounts.items()} == {
        name: failed.count(name) for name in failed
    }
    assert (incident.requests, incident.accounts) == (len(failed), len(set(failed)))
    assert incident.why.reason == "server_error"
    assert incident.overall_share == pytest.approx(len(failed) / 300, rel=0.1)
    assert abs(incident.last_harm_at - T - 10 * MINUTE) <= MINUTE


def test_failures_that_a_backup_covered_open_one_that_harmed_nobody():
    def with_backup(one):
        served = called(one.time + 1, one.account_id, connection="backup")
        return replace(served, calls=one.calls + served.calls) if one.code else one

    records = around({"share": 1}, share=0)
    (incident,) = raised(map(with_backup, records))
    failed = sum(bool(one.code) for one in records)
    assert (incident.connection, incident.requests, incident.harm.covered) == ("main", 0, failed)


def test_a_dead_shared_key_is_not_hidden_by_accounts_with_their_own():
    own = traffic(T - 600, T + 2400, 200, accounts=100, own_key=True)
    shared = around({"share": 1, "reason": "bad_key"}, per_minute=4)
    (incident,) = raised(own + [replace(one, account_id=f"{one.account_id}s") for one in shared])
    assert (incident.why.cause, incident.faults) == ("credential", ["operator"])


def test_one_trouble_widens_worsens_pauses_and_resolves_once():
    stages = [(-20, 0, 0), (0, 0.2, 0), (10, 0.2, 0.2), (20, 0, 0), (25, 1, 1), (35, 0, 0), (60,)]
    records = [
        record
        for (start, *shares), (end, *_) in zip(stages, stages[1:], strict=False)  # noqa: RUF007
        for model, share in zip(("big", "small"), shares, strict=True)
        for record in traffic(
            T + start * 60, T + end * 60, 40, share=share, model=model, seed=model
        )
    ]
    (incident,) = raised(records + traffic(T, T + HOUR, 40, model="well"))
    assert [change for _, change in incident.timeline] == ["opened", "wider", "worse", "resolved"]
    assert (incident.model, incident.models) == (None, ["big", "small"])


def test_an_incident_follows_a_cause_that_changes_but_not_a_mix_of_causes():
    unpaid = traffic(T, T + 600, 30, share=1, reason="no_balance")
    (changed,) = raised(unpaid + traffic(T + 600, T + 780, 30, share=1, reason="overloaded"))
    (mixed,) = raised(unpaid + traffic(T + 120, T + 600, 15, share=1, reason="overloaded"))
    assert [change for _, change in changed.timeline] == ["opened", "cause", "resolved"]
    assert (changed.why.reason, mixed.why.reason) == ("overloaded", "no_balance")
    assert [change for _, change in mixed.timeline] == ["opened", "resolved"]


def test_causes_that_take_turns_are_announced_once_each():
    records = [
        record
        for turn, reason in enumerate(["throttled", "overloaded"] * 4)
        for record in traffic(T + turn * 240, T + turn * 240 + 240, 60, share=0.5, reason=reason)
    ]
    (incident,) = raised(records)
    assert [change for _, change in incident.timeline] == ["opened", "cause", "resolved"]
    assert incident.why.reason == "overloaded"


def test_the_cause_of_a_mix_is_the_commonest_over_all_its_reasons():
    mix = {"throttled": 12, "overloaded": 10, "server_error": 8}
    records = [one for why, n in mix.items() for one in traffic(T, T + 600, n, share=1, reason=why)]
    (incident,) = raised(records)
    assert incident.why.reason == "overloaded"


def test_a_shared_key_that_dies_during_an_outage_is_not_hidden_by_its_errors():
    own = traffic(T, T + HOUR, 200, accounts=100, share=0.4, own_key=True)
    (incident,) = raised(own + traffic(T + 1200, T + HOUR, 10, share=1, reason="bad_key"))
    assert (incident.why.reason, incident.faults) == ("bad_key", ["upstream", "operator"])
    assert [change for _, change in incident.timeline] == ["opened", "cause", "resolved"]
    assert incident.timeline[1].at < T + 1200 + 6 * MINUTE


def test_models_that_each_have_few_calls_are_judged_together():
    records = traffic(T - HOUR, T, 20) + traffic(T, T + 600, 20, share=0.4)
    spread = [
        replace(one, calls=(replace(one.calls[0], model=f"model-{number % 100}"),))
        for number, one in enumerate(records)
    ]
    (incident,) = raised(spread)
    assert (incident.model, incident.opened_at - T <= 4 * MINUTE) == (None, True)


def test_a_retired_model_does_not_swallow_the_next_outage():
    gone = around({"share": 1, "reason": "unknown_model"}, lasts=HOUR, per_minute=10, model="old")
    outage = traffic(T + 1200, T + 1800, 30, share=1)
    assert [(one.kind, one.model) for one in raised(gone + outage)] == [
        ("model_gone", "old"),
        ("errors", "big"),
    ]


def test_it_stays_open_while_nothing_is_served_and_ends_when_nobody_calls():
    records = traffic(T, T + 5 * HOUR, 3, accounts=3, share=1)
    (still_open,), (ended,) = raised(records, T + 6 * HOUR), raised(records)
    assert (still_open.resolved_at, round((ended.resolved_at - T) / HOUR)) == (None, 7)
