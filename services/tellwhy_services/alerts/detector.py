"""Opens, widens and resolves one connection's incidents. No I/O, and the time is passed in.

The live job and the replay both give it each minute's counts. A connection has at most one open
incident of errors or slowness, and one of models that are gone, which may stay open for days.
"""

import hashlib
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping

from msgspec import Struct, field

from tellwhy_services.alerts.counts import NO_ACCOUNT, Counts
from tellwhy_services.alerts.cusum import RECOVERY, THRESHOLD, Cusum, Evidence, Monitor
from tellwhy_services.alerts.incident import Change, Harm, Incident, Milestone
from tellwhy_services.alerts.model import IN_USE_S, Model, Users
from tellwhy_services.alerts.symptoms import SYMPTOMS, SymptomName

# A minute is judged this long after it ends, as exporters send spans every five seconds.
GRACE_S = 6
# An incident resolves after at least this many times `alerts.recovered_after` of usual calls.
HOLD_PER_WAIT = 5
# With more accounts in a minute, those that were served as usual are pooled.
_MAX_NAMED = 8
# Callers choose the names of models, so their number needs a bound.
_MAX_MODELS = 1000
# When one model reaches the threshold, those with at least this score join its incident.
_THRESHOLD_TO_JOIN = 0.7 * THRESHOLD
# False alarms grow with the number of models, so beyond this many, each needs more evidence.
_FEW_MODELS = 3
# They also grow with the calls: a threshold of log(n) gives well under one in n usual calls. So a
# quiet connection needs only the logarithm of its calls in this many days, and at least this much.
_DAYS_PER_ALARM, _MIN_THRESHOLD = 3, 8
_DAY_S = 86_400
# A third or further model is announced only this long after the last announcement.
_WIDER_AGAIN_S = 1800
# To be announced as worse, the share must double, and also grow by this much.
_MUCH_WORSE = 0.3
# The first minutes are partly healthy, so their share is too low to compare with.
_SETTLES_IN_S = 300
_CALLS_TO_COMPARE = 20
_RECENT_DECAY = 0.7
# The cause has changed after this many failures in a row with another one.
_FAILURES_FOR_NEW_CAUSE = 20
# A hit extends the incident only while the score is near its cap. Later ones are background errors.
_ONGOING_ABOVE = 0.95 * RECOVERY

Changes = list[tuple[Change, Incident]]


class Pool(Cusum, omit_defaults=True):
    """Tests the models that are not in trouble together, as each may have too few calls.

    `by_model` is what each has added since the score left zero.
    """

    by_model: dict[str, float] = field(default_factory=dict)


class Detector(Struct, omit_defaults=True):
    connection: str
    models: dict[str, Model] = {}
    pools: dict[SymptomName, Pool] = {}
    users: Users = field(default_factory=Users)
    # Served calls, decayed exponentially over a day.
    daily_calls: float = 0

    def pool_healthy_accounts(self, name: str, counts: Counts) -> None:
        """Merges the accounts that were served as usual, before the counts are judged."""
        if len(counts.accounts()) > _MAX_NAMED:
            model = self.models.get(name) or Model()
            limits = model.slow_from(counts)
            named = {failure.account for failure in counts.failed} | {NO_ACCOUNT}
            named.update(key[0] for key in counts.served if key[3] >= limits[key[2]])
            counts.pool_all_but(named.union(*(one.contributed for one in model.monitors.values())))

    def merge_late_minutes(
        self, minutes: Mapping[int, dict[str, Counts]]
    ) -> dict[int, dict[str, Counts]]:
        """Calls of a minute that has been judged join their model's next minute.

        Alone, a few late failures would lack the successes that came on time.
        """
        joined: dict[int, dict[str, Counts]] = {minute: {} for minute in sorted(minutes)}
        for name in {name for counts in minutes.values() for name in counts}:
            judged = self.models[name].users.latest_at if name in self.models else -1
            own = [minute for minute in joined if name in minutes[minute]]
            first_new = next((minute for minute in own if minute > judged), own[-1])
            joined[first_new][name] = together = Counts()
            for minute in own:
                if minute > first_new:
                    joined[minute][name] = minutes[minute][name]
                else:
                    together.add(minutes[minute][name].pack())
        return {minute: counts for minute, counts in joined.items() if counts}

    def observe(
        self,
        minute: int,
        counts: Mapping[str, Counts],
        incidents: list[Incident],
        now: float,
        hold_s: float,
    ) -> Changes:
        """`incidents` are its open ones, which are changed in place.

        `minute` is the calls' own time, which may lag `now`. Recovery takes at least `hold_s`.
        """
        pooled: defaultdict[SymptomName, dict[str, Evidence]] = defaultdict(dict)
        all_alone = True
        if counts:
            self.daily_calls *= math.exp(-max(minute - self.users.latest_at, 0) / _DAY_S)
            self.daily_calls += sum(sum(one.served.values()) for one in counts.values())
            self.users.add(set().union(*(one.accounts() for one in counts.values())), minute)
        is_shared, weight = not self.users.is_only_one(minute), self._evidence_weight(minute)
        for name, one in sorted(counts.items()):
            if model := self._model(name, one):
                reading = model.read(minute, one, connection_is_shared=is_shared)
                all_alone = all_alone and reading.alone
                for symptom, evidence in model.measure(reading, now, hold_s, weight).items():
                    pooled[symptom][name] = evidence
        for symptom, by_model in pooled.items():
            self._test_together(symptom, by_model, minute, alone=all_alone)
        changes = []
        for gone in (False, True):
            changes += self._open_or_update(incidents, minute, now, gone=gone)
        return changes + self.expire(incidents, now)

    def expire(self, incidents: list[Incident], now: float) -> Changes:
        """Resolves those that have no model left in trouble."""
        changes: Changes = []
        for incident in list(incidents):
            monitors = [g for *_, g in self._monitors(gone=incident.kind == "model_gone")]
            for monitor in monitors:
                if monitor.trouble is not None and (not monitor.score or monitor.is_stale(now)):
                    monitor.reset()
            if all(monitor.trouble is None for monitor in monitors):
                incidents.remove(incident)
                incident.resolved_at = max(now, incident.opened_at)
                changes.append(_add_milestone("resolved", incident, now))
        return changes

    def clamp_future_times(self, now: float) -> None:
        """After the clock ran ahead. Otherwise every new minute would be taken for a late one."""
        if self.users.latest_at > now:
            self.users = Users()
        for model in self.models.values():
            if model.users.latest_at > now:
                model.users = Users()
            for monitor in model.monitors.values():
                monitor.hit_at, monitor.missed_at = (
                    min(monitor.hit_at, now),
                    min(monitor.missed_at, now),
                )

    def reset(self) -> None:
        """Forgets all trouble, and keeps what is usual."""
        self.pools = {}
        for model in self.models.values():
            for monitor in model.monitors.values():
                monitor.reset()

    def _evidence_weight(self, minute: int) -> float:
        """Scales the evidence, which acts as a threshold that suits this connection's traffic."""
        for_calls = math.log(max(self.daily_calls * _DAYS_PER_ALARM, 1))
        in_use = sum(minute - model.users.latest_at <= IN_USE_S for model in self.models.values())
        # Bonferroni's correction.
        for_models = math.log(max(in_use / _FEW_MODELS, 1))
        return THRESHOLD / (min(max(for_calls, _MIN_THRESHOLD), THRESHOLD) + for_models)

    def _model(self, name: str, counts: Counts) -> Model | None:
        """None for a name that the provider has only ever called unknown, which is a typo."""
        if name not in self.models:
            if counts.is_unknown_model():
                return None
            if len(self.models) >= _MAX_MODELS:
                del self.models[min(self.models, key=self._eviction_rank)]
            self.models[name] = Model()
        return self.models[name]

    def _eviction_rank(self, name: str) -> tuple[bool, float]:
        model = self.models[name]
        return model.has_served, model.users.latest_at

    def _monitors(self, *, gone: bool) -> Iterator[tuple[str, SymptomName, Monitor]]:
        for name, model in self.models.items():
            for symptom, monitor in model.monitors.items():
                if (symptom == "gone") == gone:
                    yield name, symptom, monitor

    def _test_together(
        self, symptom: SymptomName, by_model: dict[str, Evidence], minute: int, *, alone: bool
    ) -> None:
        pool, evidence = self.pools.setdefault(symptom, Pool()), Evidence.of_all(by_model.values())
        alone = alone and len(evidence.accounts) == 1
        pool.rise(evidence, minute, alone=alone)
        pool.score = min(pool.score, THRESHOLD)
        if not pool.score:
            pool.by_model = {}
            return
        monitors = {name: self.models[name].monitors[symptom] for name in by_model}
        for name, one in by_model.items():
            ratio = sum(one.accounts.values())
            pool.by_model[name] = min(pool.by_model.get(name, 0) + ratio, monitors[name].score)
        # If one model accounts for it, that model's own test decides.
        if pool.score >= THRESHOLD and sum(sorted(pool.by_model.values())[:-1]) >= THRESHOLD / 2:
            for _, name, monitor in self._monitors(gone=False):
                if name == symptom and monitor.trouble is None and monitor.score:
                    monitor.enter_trouble(min(monitor.score, RECOVERY))
            del self.pools[symptom]

    def _open_or_update(
        self, incidents: list[Incident], minute: int, now: float, *, gone: bool
    ) -> Changes:
        """Opens or updates the incident of gone models, or else that of errors and slowness."""
        incident = next((one for one in incidents if (one.kind == "model_gone") == gone), None)
        monitors = [one for one in self._monitors(gone=gone) if one[2].score or one[2].harm]
        if any(monitor.score >= THRESHOLD for *_, monitor in monitors):
            for _, symptom, monitor in monitors:
                if monitor.trouble is None and monitor.score >= _THRESHOLD_TO_JOIN:
                    monitor.enter_trouble()
                    self.pools.pop(symptom, None)
        troubled = [one for one in monitors if one[2].trouble is not None]
        if not troubled:
            return []
        change: Change | None = None
        if incident is None:
            incidents.append(incident := self._new_incident(troubled, minute, now))
            change = "opened"
        elif any(name not in incident.models for name, *_ in troubled):
            if len(incident.models) == 1 or now - incident.timeline[-1].at >= _WIDER_AGAIN_S:
                change = "wider"
        incident.models = sorted({*incident.models, *(name for name, *_ in troubled)})
        update = _take_harm(incident, troubled, minute, now)
        # A new cause outranks "wider", because chats are told of no other update.
        if change is None or (change, update) == ("wider", "cause"):
            change = update
        return [_add_milestone(change, incident, now)] if change else []

    def _new_incident(
        self, troubled: list[tuple[str, SymptomName, Monitor]], minute: int, now: float
    ) -> Incident:
        name, symptom, worst = max(troubled, key=lambda one: one[2].harm.hit if one[2].harm else 0)
        model, kind = self.models[name], SYMPTOMS[symptom].kind
        digest = hashlib.sha256(f"{self.connection} {kind} {minute} {int(now // 60)}".encode())
        return Incident(
            id=f"inc_{digest.hexdigest()[:12]}",
            kind=kind,
            connection=self.connection,
            models=[],
            last_harm_at=minute + 60,
            started_at=min((g.harm and g.harm.since) or minute for *_, g in troubled),
            opened_at=now,
            usual_share=worst.observed,
            usual_failure_share=model.usual_failure_share,
            usual_first_output_s=model.usual_first_output_s,
        )


def _take_harm(
    incident: Incident, troubled: list[tuple[str, SymptomName, Monitor]], minute: int, now: float
) -> Change | None:
    """Moves the monitors' harm to the incident, and says what to announce of that."""
    is_worse = incident.kind == "slow" and any(name != "slow" for _, name, _ in troubled)
    if is_worse:
        incident.kind, incident.usual_share = "errors", incident.usual_failure_share
        incident.harm.calls = incident.harm.hit = 0
        incident.share, incident.recent = 0, (0, 0)
    harm, is_ongoing = Harm(), False
    is_refused = any(name == "refused" and one.harm and one.harm.hit for _, name, one in troubled)
    for _, name, monitor in troubled:
        if part := monitor.harm:
            # A dead key outranks passing errors, however many: somebody must mend it.
            if is_refused and name != "refused":
                part.whys = []
            is_ongoing = is_ongoing or (part.hit > 0 and monitor.score > _ONGOING_ABOVE)
            if SYMPTOMS[name].kind != incident.kind:
                part.calls = part.hit = 0
            harm.add(part)
            monitor.harm = None
    has_changed = is_ongoing and _follow_cause(incident, harm)
    incident.add_harm(harm)
    has_new_cause = _announce_cause(incident, has_changed=has_changed)
    if is_ongoing or not incident.overall_share:
        incident.last_harm_at = max(incident.last_harm_at, minute + 60)
        incident.overall_share = _share(incident.harm.hit, incident.harm.calls)
    calls, hits = (number * _RECENT_DECAY for number in incident.recent)
    incident.recent = calls, hits = calls + harm.calls, hits + harm.hit
    share, much_worse = _share(hits, calls), max(2 * incident.share, incident.share + _MUCH_WORSE)
    if not incident.share or now - incident.opened_at < _SETTLES_IN_S:
        incident.share = max(incident.share, share)
    elif calls >= _CALLS_TO_COMPARE and share >= much_worse:
        incident.share, is_worse = share, True
    return "cause" if has_new_cause else "worse" if is_worse else None


def _follow_cause(incident: Incident, harm: Harm) -> bool:
    """Forgets a cause that has stopped while calls still fail, so that the advice stays true."""
    known = incident.why.cause, incident.why.fault
    if not incident.harm.whys or any((why.cause, why.fault) == known for why, _ in harm.whys):
        incident.other_failures = 0
        return False
    incident.other_failures += sum(count for _, count in harm.whys)
    if incident.other_failures < _FAILURES_FOR_NEW_CAUSE:
        return False
    incident.harm.whys, incident.other_failures = [], 0
    return True


def _announce_cause(incident: Incident, *, has_changed: bool) -> bool:
    """A fault's causes are news only once each, so throttling and 5xx in turns do not flap."""
    _, fault = current = incident.why.cause, incident.why.fault
    is_news = fault not in incident.faults or (
        has_changed and (current not in incident.announced or fault != incident.announced[-1][1])
    )
    if is_news:
        incident.announced.append(current)
    return is_news


def _share(hits: float, calls: float) -> float:
    return round(min(max(hits, 0) / calls, 1), 3) if calls > 0 else 0


def _add_milestone(change: Change, incident: Incident, now: float) -> tuple[Change, Incident]:
    incident.timeline.append(Milestone(now, change))
    return change, incident
