"""Scores the incident rules on made-up weeks, beside two common rules, or measures their cost."""

import argparse
import random
import statistics
import tempfile
import time
from collections import Counter, defaultdict, deque
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from sqlalchemy import func, select

from incident_traffic import DAY, EPOCH, TEAMS, VERDICTS, Simulation, Trouble
from processes import print_head, print_row
from tellwhy._internal import Call, RequestRecord
from tellwhy_services.alerts import watch
from tellwhy_services.alerts.counts import Minute, count_calls, new_minute
from tellwhy_services.alerts.replay import replay
from tellwhy_services.queries import calls, incidents
from tellwhy_services.settings import load_settings
from tellwhy_services.store import open_store, schema
from tellwhy_services.store.database import lock_aggregates
from tellwhy_services.store.observations import Observations

# An incident that harms fewer calls counts neither as found nor as missed.
MIN_HARM = 15


class Alert(NamedTuple):
    connection: str
    model: str | None
    opened: float
    resolved: float


def ours(minutes: list[tuple[int, Minute]]) -> Iterator[Alert]:
    end = minutes[-1][0] + DAY
    for one in replay(minutes, end, hold_s=600):
        yield Alert(one.connection, one.model, one.opened_at, one.resolved_at or end)


def threshold_rule(window: int, is_bad):
    """It alerts for a model while `is_bad(failed, calls)` holds over the last `window` minutes."""

    def rule(minutes: list[tuple[int, Minute]]) -> Iterator[Alert]:
        recent, opened = defaultdict(deque), {}
        for minute, counts in minutes:
            for place, one in counts.items():
                served, failed, *_ = one.totals()
                recent[place].append((minute, 0 if one.is_unknown_model() else failed, served))
            for place, seen in recent.items():
                while seen and seen[0][0] <= minute - 60 * window:
                    seen.popleft()
                failed = sum(one[1] for one in seen)
                if is_bad(failed, failed + sum(one[2] for one in seen)):
                    opened.setdefault(place, minute + 60)
                elif place in opened:
                    yield Alert(*place, opened.pop(place), minute + 60)

    return rule


RULES = {
    "tellwhy": ours,
    "Five errors in a minute": threshold_rule(1, lambda failed, _: failed >= 5),
    "20% of an hour": threshold_rule(60, lambda failed, calls: calls >= 20 and failed >= calls / 5),
}


class Score:
    def __init__(self) -> None:
        self.counts, self.to_alert, self.to_resolve = Counter(), [], []

    def add(self, troubles: list[Trouble], alerts: list[Alert], verbose: bool) -> None:
        unexplained = set(alerts)
        for one in troubles:
            own = [
                alert
                for alert in alerts
                if alert.connection == one.connection
                and (alert.model == one.model or None in (alert.model, one.model))
                and one.start <= alert.opened - EPOCH <= one.end + 600
            ]
            unexplained -= set(own)
            if one.harmed >= MIN_HARM:
                self.counts.update(incidents=1, found=bool(own), alerts=len(own))
                if own:
                    self.to_alert.append(min(alert.opened for alert in own) - EPOCH - one.start)
                    self.to_resolve.append(max(alert.resolved for alert in own) - EPOCH - one.end)
                if verbose and len(own) != 1:
                    print(f"{len(own)} alerts for {one}")
        self.counts.update(false=len(unexplained))
        for alert in unexplained if verbose else ():
            print(f"False: {alert.model or alert.connection} at {alert.opened - EPOCH:.0f}")

    def row(self) -> list[str]:
        counts = self.counts
        return [
            f"{counts['found']} of {counts['incidents']}",
            str(counts["false"]),
            f"{counts['alerts'] / max(counts['found'], 1):.2f}",
            *(f"{statistics.median(s or [0]) / 60:.1f}" for s in (self.to_alert, self.to_resolve)),
        ]


def score(seeds: list[int], verbose: bool) -> None:
    columns = "Found", "False alarms", "Alerts for each", "Minutes to alert", "Minutes to resolve"
    print_head("Team", "Rule", *columns)
    for name, team in TEAMS.items():
        scores = {rule: Score() for rule in RULES}
        for seed in seeds:
            week, minutes = Simulation(team, seed, days=7), defaultdict(new_minute)
            for record in week.records():
                count_calls(record, minutes)
            for rule, apply in RULES.items():
                alerts = list(apply(sorted(minutes.items())))
                scores[rule].add(week.incidents, alerts, verbose and apply is ours)
        for rule, one in scores.items():
            print_row(name, rule, *one.row())


def busy_second(at: float, chance: random.Random, rate: int, failing: float) -> list[RequestRecord]:
    """3,000 accounts on 200 models of four connections. `failing` is the share on one of those."""
    records = []
    for number in range(rate):
        model, wait = int(200 * chance.random() ** 2), chance.lognormvariate(0, 0.5)
        place = {"connection": f"connection-{model % 4}", "model": f"model-{model}"}
        fails = chance.random() < (failing if model % 4 == 0 else 0.005)
        verdict = VERDICTS["overloaded"] if fails else None
        began, tokens = at + number / rate - wait, int(chance.lognormvariate(7.5, 1))
        outcome = {"outcome": "failed", "verdict": verdict} if verdict else {"first_output_s": wait}
        call = Call(
            began, wait, operation="chat", stream=True, input_tokens=tokens, **place, **outcome
        )
        fields = RequestRecord.verdict_fields(verdict) if verdict else {}
        account = f"acct_{int(3000 * chance.random() ** 2):016x}"
        records.append(
            RequestRecord(
                f"{at}-{number}",
                began,
                wait,
                account_id=account,
                operation="chat",
                calls=(call,),
                **fields,
            )
        )
    return records


def cost(rate: int, database_url: str | None) -> None:
    """The job runs as often as it would in a server. Only the clock is made up."""
    chance, start = random.Random(0), time.time() // 60 * 60 - 3600
    print_head("Traffic", "The job, of a core", "Counting them, of a core", "Counts of a week")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "tellwhy.toml")
        path.write_text(f'database_url = "{database_url}"' if database_url else "")
        settings = load_settings(path)
        with open_store(settings) as store:
            due = now = start
            for name, failing in (("Usual", 0.005), ("35% errors on 50 models", 0.35)):
                job_s, counting_s, seconds, size = 0.0, 0.0, 240, counts_size(store)
                for now in range(int(now) + 1, int(now) + 1 + seconds):  # noqa: B020
                    records = busy_second(now - 1, chance, rate, failing)
                    began = time.thread_time()
                    for quarter in range(4):
                        observations = Observations()
                        for record in records[quarter::4]:
                            observations.add(record)
                        with store.write() as db:
                            lock_aggregates(db)
                            observations.write(db)
                    counting_s += time.thread_time() - began
                    if now >= due:
                        began = time.thread_time()
                        watch.check(settings, store, now)
                        job_s += (took := time.thread_time() - began)
                        due = now + watch.wait_s(took, now)
                week = (counts_size(store) - size) / seconds * 7 * DAY / 1e6
                shares = (f"{cpu_s / seconds:.2%}" for cpu_s in (job_s, counting_s))
                print_row(name, *shares, f"{week:,.0f} MB")
            (incident,) = incidents.list_incidents(settings, store).incidents
            began = time.thread_time()
            report = incidents.incident_report(settings, store, incident.id)
            calls.calls_by_period(store, report.connection, report.models, start, now)
            took_ms = (time.thread_time() - began) * 1000
            print(
                f"\nIts report, with {report.accounts:,} accounts, takes {took_ms:.0f} ms of CPU."
            )


def counts_size(store) -> int:
    with store.read() as db:
        return db.scalar(select(func.sum(func.length(schema.call_counts.c.counts)))) or 0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["score", "cost"])
    parser.add_argument("--seeds", type=int, nargs="+", default=[201, 202, 203])
    parser.add_argument("--verbose", action="store_true", help="list misses and false alarms")
    parser.add_argument("--rate", type=int, default=1000, help="requests a second, for the cost")
    parser.add_argument("--database-url", help="an empty PostgreSQL database, in place of SQLite")
    given = parser.parse_args()
    if given.part == "score":
        score(given.seeds, given.verbose)
    else:
        cost(given.rate, given.database_url)


if __name__ == "__main__":
    main()
