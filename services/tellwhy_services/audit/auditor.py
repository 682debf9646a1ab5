"""Runs every check on each record, and keeps count."""

from collections import Counter

from tellwhy import scrub
from tellwhy_lint.findings import Finding, Span
from tellwhy_services.audit.checks import CHECKS, Check, Memory
from tellwhy_services.audit.records import Record

MAX_FINDINGS_A_CHECK = 1000


class Auditor:
    """`found` counts by code, also past the findings that are kept."""

    def __init__(self) -> None:
        self.records = 0
        self.findings: list[Finding] = []
        self.found: Counter[str] = Counter()
        self.memory = Memory()
        self._supported: set[str] = set()

    def take(self, place: str, row: int, record: Record) -> None:
        self.records += 1
        record.service = record.service or place
        for check in CHECKS:
            if check.applies(record):
                self._supported.add(check.code)
                if message := check.judge(record, self.memory):
                    self._note(check.code, message, place, row)

    def unsupported(self) -> list[Check]:
        """The checks to which no record gave anything to judge."""
        return [check for check in CHECKS if check.code not in self._supported]

    def _note(self, code: str, message: str, place: str, row: int) -> None:
        self.found[code] += 1
        if self.found[code] <= MAX_FINDINGS_A_CHECK:
            # Never with the record itself, which may hold a secret.
            self.findings.append(Finding(scrub(place), Span(row, 1, row, 1), code, scrub(message)))
