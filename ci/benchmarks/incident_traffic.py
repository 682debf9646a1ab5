"""Made-up days of four kinds of team, with known incidents and with things that are none.

Traffic comes in conversations, whose prompts grow with each turn. Accounts have habits, such as
long reasoning or office hours. Providers are slower at their busy time of day. Trouble begins at
once, builds up, or comes and goes.
"""

import math
import random
from collections.abc import Iterator
from dataclasses import dataclass, replace

from tellwhy._internal import Call, Evidence, RequestRecord, judge

MINUTE, HOUR, DAY = 60, 3600, 86_400
EPOCH = 1_767_225_600
VERDICTS = {
    reason: judge(Evidence("provider", reason=reason))
    for reason in ("server_error", "overloaded", "throttled", "broken_stream", "bad_key")
} | {
    reason: judge(Evidence("provider", reason=reason, key="own"))
    for reason in ("unknown_model", "context_too_long", "key_cap")
}


@dataclass(frozen=True)
class Model:
    connection: str
    name: str
    calls_per_minute: float
    failing: float
    first_output_s: float
    streams: bool = True


@dataclass(frozen=True)
class Team:
    """`accounts` is 0 where spans name none. Some have `own_keys`, as a share."""

    models: tuple[Model, ...]
    accounts: int
    own_keys: float = 0
    marks_retries: bool = False


TEAMS = {
    "A reseller, 400 accounts": Team(
        (
            Model("east", "swift", 14, 0.003, 0.35),
            Model("east", "deep", 6, 0.012, 7),
            Model("east", "vectors", 8, 0.0005, 0.08, streams=False),
            Model("west", "broad", 9, 0.035, 1.6),
            Model("west", "tiny", 3, 0.006, 0.25),
            Model("local", "open", 4, 0.001, 0.9),
        ),
        accounts=400,
        own_keys=0.4,
        marks_retries=True,
    ),
    "One account": Team(
        (Model("main", "large", 12, 0.006, 1.1), Model("main", "small", 5, 0.002, 0.3)), accounts=1
    ),
    "No accounts, no streams": Team(
        (
            Model("api", "writer", 15, 0.008, 0.7, streams=False),
            Model("api", "sorter", 6, 0.002, 0.3, streams=False),
        ),
        accounts=0,
    ),
    "One call a minute": Team((Model("only", "model", 1, 0.005, 1.4),), accounts=8),
}


@dataclass
class Trouble:
    """`outcome` is a reason, `hang` or `slow`. A `model` of None is every one on the connection."""

    connection: str
    model: str | None
    outcome: str
    share: float
    start: float
    end: float
    course: str = "sudden"
    slower: float = 1
    harmed: int = 0

    def share_at(self, model: Model, at: float) -> float:
        is_there = model.connection == self.connection and self.model in (None, model.name)
        if not (is_there and self.start <= at < self.end):
            return 0
        if self.course == "builds up":
            return self.share * min((at - self.start) / (6 * MINUTE), 1)
        if self.course == "comes and goes":
            return self.share * ((at - self.start) % (7 * MINUTE) < 4 * MINUTE)
        return self.share


@dataclass(frozen=True)
class Habit:
    """How one account calls. With an `outcome`, it brings that on itself."""

    account: str | None
    own_key: bool = False
    prompt: float = 1
    thinking: float = 1
    outcome: str | None = None


class Simulation:
    def __init__(self, team: Team, seed: int, days: int) -> None:
        self.team, self.length, self.random = team, days * DAY, random.Random(seed)
        self.incidents = list(self._plan())
        self._blips = [self._blip() for _ in range(4 * days)]
        self._habits = [self._habit(number) for number in range(max(team.accounts, 1))]
        self._popularity = [self.random.paretovariate(1.2) for _ in self._habits]
        self._by_hour = [
            [one for one in self.incidents + self._blips if one.start - HOUR < at < one.end]
            for at in range(0, self.length + DAY, HOUR)
        ]

    def records(self) -> Iterator[RequestRecord]:
        """In no particular order."""
        chance = self.random
        for model in self.team.models:
            at = 0.0
            while (
                at := at + chance.expovariate(model.calls_per_minute / 60 / 3 * 1.7)
            ) < self.length:
                if chance.random() < _busyness(at) / 1.7:
                    (habit,) = chance.choices(self._habits, self._popularity)
                    yield from self._conversation(model, habit, at)
        for at in range(DAY // 2, self.length, DAY // 2):
            yield from self._misbehaviour(at + chance.uniform(-3, 3) * HOUR)

    def _plan(self) -> Iterator[Trouble]:
        chance = self.random
        for slot in range(12 * HOUR, self.length - 6 * HOUR, 7 * HOUR):
            model, start = chance.choice(self.team.models), slot + chance.uniform(0, HOUR)
            outcome, low, high, reach = chance.choice(
                [
                    ("server_error", 0.15, 0.7, None),
                    ("overloaded", 0.15, 0.7, model.name),
                    ("broken_stream", 0.15, 0.5, model.name),
                    ("throttled", 0.3, 0.8, model.name),
                    ("server_error", 1, 1, None),
                    ("bad_key", 1, 1, None),
                    ("hang", 0.4, 1, model.name),
                    ("slow", 0.7, 1, model.name),
                    ("slow", 0.7, 1, None),
                    ("unknown_model", 1, 1, model.name),
                ]
            )
            courses = ["sudden"] * 3 + ["builds up", "comes and goes"] * (low < 1)
            end = start + min(chance.lognormvariate(math.log(70), 0.7), 240) * MINUTE
            share, slower = chance.uniform(low, high), chance.uniform(5, 15)
            yield Trouble(
                model.connection, reach, outcome, share, start, end, chance.choice(courses), slower
            )

    def _blip(self) -> Trouble:
        chance = self.random
        start, outcome = chance.uniform(0, self.length), chance.choice(["server_error", "slow"])
        connection, end = chance.choice(self.team.models).connection, start + chance.uniform(2, 20)
        return Trouble(connection, None, outcome, 1, start, end, slower=10)

    def _habit(self, number: int) -> Habit:
        chance = self.random
        account = f"account-{number}" if self.team.accounts else None
        thinking = chance.uniform(3, 8) if number % 12 == 5 else chance.lognormvariate(0, 0.2)
        own_key = chance.random() < self.team.own_keys
        return Habit(account, own_key, chance.lognormvariate(0, 0.8), thinking)

    def _conversation(self, model: Model, habit: Habit, at: float) -> Iterator[RequestRecord]:
        """Three turns on average."""
        tokens = 700 * habit.prompt * self.random.lognormvariate(0, 0.6)
        while True:
            for record in self._request(model, habit, at, int(tokens)):
                yield record
                at = record.time + record.duration_s - EPOCH
            if self.random.random() < 1 / 3:
                return
            at, tokens = at + self.random.expovariate(1 / 25), min(tokens * 1.5, 150_000)

    def _misbehaviour(self, start: float) -> Iterator[RequestRecord]:
        """For 20 minutes, one account does something that is nobody else's trouble."""
        chance = self.random
        model, habit = chance.choice(self.team.models), chance.choice(self._habits)
        choices = [
            (model, replace(habit, outcome="context_too_long"), 2000),
            (model, replace(habit, outcome="key_cap", own_key=True), 2000),
            (replace(model, name=model.name + "x"), replace(habit, outcome="unknown_model"), 2000),
            (model, habit, 400_000),
            (model, habit, 2000),
        ]
        if self.team.accounts > 1:
            choices += [
                (model, replace(habit, outcome=outcome), 2000)
                for outcome in ("server_error", "throttled", "hang")
            ] + [(model, replace(habit, thinking=15), 2000)]
        model, habit, tokens = chance.choice(choices)
        for _ in range(500):
            yield from self._request(model, habit, start + chance.uniform(0, 20 * MINUTE), tokens)

    def _request(
        self, model: Model, habit: Habit, at: float, tokens: int
    ) -> Iterator[RequestRecord]:
        """With the two retries of a stock SDK. One prompt in 2,000 fails every time."""
        if self.random.random() < 0.0005:
            habit = replace(habit, outcome="server_error")
        for attempt in range(3):
            call = self._call(model, habit, at, tokens)
            fields = RequestRecord.verdict_fields(call.verdict) if call.verdict else {}
            yield RequestRecord(
                f"{self.random.getrandbits(64):016x}",
                call.time,
                call.duration_s,
                account_id=habit.account,
                operation="chat",
                own_key=habit.own_key,
                attempt=attempt if self.team.marks_retries else None,
                cancelled=call.outcome == "abandoned",
                calls=(call,),
                **fields,
            )
            if call.outcome == "served" or (call.verdict and not call.verdict.should_retry):
                return
            at += call.duration_s + 0.5 * 2**attempt

    def _call(self, model: Model, habit: Habit, at: float, tokens: int) -> Call:
        chance, outcome = self.random, habit.outcome
        wait = model.first_output_s * habit.thinking * (1 + tokens / 20_000)
        wait *= chance.lognormvariate(0, 0.6) * (0.6 + 0.4 * _busyness(at))
        output = int(chance.lognormvariate(math.log(150), 1)) if model.first_output_s > 0.1 else 0
        writing = output / 70 * chance.lognormvariate(0, 0.2)
        if not outcome and chance.random() < model.failing:
            outcome = "server_error"
        for one in () if outcome else self._by_hour[int(at // HOUR)]:
            is_spared = one.outcome == "bad_key" and habit.own_key
            if not is_spared and chance.random() < one.share_at(model, at):
                one.harmed += 1
                if one.outcome == "slow":
                    wait, writing = (
                        wait * one.slower,
                        writing * (1 if model.streams else one.slower),
                    )
                else:
                    outcome = one.outcome
        call = {"connection": model.connection, "model": model.name, "operation": "chat"}
        call |= {"time": EPOCH + at, "own_key": habit.own_key, "stream": model.streams}
        if outcome == "hang":
            patience = chance.choice((10, 20, 45, 90))
            return Call(duration_s=patience, outcome="abandoned", silent_s=patience, **call)
        if outcome:
            took = chance.uniform(0.05, 2)
            return Call(duration_s=took, outcome="failed", verdict=VERDICTS[outcome], **call)
        call |= {"input_tokens": tokens, "output_tokens": output}
        return Call(
            duration_s=wait + writing, first_output_s=wait if model.streams else None, **call
        )


def _busyness(at: float) -> float:
    """From 0.3 at night to 1.7 in the afternoon."""
    return 1 - 0.7 * math.cos(2 * math.pi * (at / DAY - 1 / 8))
