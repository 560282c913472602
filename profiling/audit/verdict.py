"""From the outcomes of the checks to the report: one entry for each cause, and no pass that was not earned."""

import dataclasses
from collections import defaultdict
from pathlib import Path

from dsource.cells import place
from dsource.profiling.audit.evidence import Evidence
from dsource.profiling.audit.registry import (
    APPLIED,
    CAUSES,
    CannotTell,
    Copies,
    Fault,
    Outcome,
    Remark,
    Suspicion,
    effect_of,
)
from dsource.profiling.reports.audit import Copy, Exhibit, Reading, Skipped
from dsource.profiling.reports.record import Finding
from dsource.profiling.results import Audit


class Verdict:
    """Collects the outcomes of one or more loops."""

    def __init__(self, *, has_several_loops: bool) -> None:
        self._has_several_loops = has_several_loops
        self._outcomes: dict[str, list[Outcome]] = defaultdict(list)
        self._findings: dict[object, Finding] = {}
        self._suspicions: dict[object, Finding] = {}
        self._readings: list[Reading] = []
        self._notes: list[str] = []

    def add(self, evidence: Evidence | None, outcomes: dict[str, list[Outcome]]) -> None:
        if evidence:
            call = evidence.training.call
            loop = place(Path(call.file).name, call.number) if call and self._has_several_loops else None
            self._readings += [dataclasses.replace(data.reading(), loop=loop) for data in evidence.read]
            self._notes += _notes_on_used_iterators(evidence)
        # Fits that share their data share its faults, though a fault with no line of its own gets each fit's.
        known = {(each.code, each.message) for each in (*self._findings.values(), *self._suspicions.values())}
        for code in outcomes:
            for outcome in _without_effects(code, outcomes):
                self._outcomes[code].append(outcome)
                if isinstance(outcome, Fault) and (code, outcome.message) not in known:
                    self._add_fault(code, outcome, evidence)
            self._outcomes.setdefault(code, [])

    def _add_fault(self, code: str, fault: Fault, evidence: Evidence | None) -> None:
        """Give a fault its line. A stage that several modes or loops run is reported once."""
        fallback = None
        if evidence:
            data = evidence.modes[fault.mode]
            fallback = data.inputs.defined_at or evidence.training.call
            if not (data.pipeline.shows_stages or data.root.inputs):
                fault = dataclasses.replace(fault, stage=None)
        finding = fault.finding(code, fallback)
        where = code, finding.file, finding.line
        is_placed = (fault.stage or fault.line) and finding.line
        if isinstance(fault, Suspicion):
            self._suspicions.setdefault(where, finding)
        elif is_placed and code != "spec-mismatch":  # One map may break a spec in several ways.
            self._findings.setdefault(where, finding)
        else:
            self._findings.setdefault(finding, finding)

    def report(self, target: str, *, ignored: tuple[str, ...], strict: bool) -> Audit:
        notes = list(self._notes)
        passed: list[str] = []
        inapplicable: list[str] = []
        skipped: list[Skipped] = []
        exhibits: list[Exhibit] = []
        copies: tuple[Copy, ...] = ()
        for code, outcomes in self._outcomes.items():
            if not any(isinstance(outcome, Fault | CannotTell) for outcome in outcomes):
                (passed if APPLIED in outcomes else inapplicable).append(code)
            skipped += [Skipped(code=code, reason=each.reason) for each in outcomes if isinstance(each, CannotTell)]
            notes += [each.text for each in outcomes if isinstance(each, Remark)]
            pictures = [each.picture for each in outcomes if isinstance(each, Fault | Remark) and each.picture]
            exhibits += [Exhibit(code=code, caption=picture.caption, png=picture.png) for picture in pictures[:1]]
            # Each loop numbers its own examples, so the pairs are those of the first that has any.
            copies = copies or next((each.pairs for each in outcomes if isinstance(each, Copies)), ())
        return Audit(
            target=target,
            findings=tuple(self._findings.values()),
            suspicions=tuple(self._suspicions.values()),
            strict=strict,
            readings=tuple(self._readings),
            passed=tuple(passed),
            inapplicable=tuple(inapplicable),
            skipped=tuple(dict.fromkeys(skipped)),
            ignored=ignored,
            notes=tuple(dict.fromkeys(notes)),
            copies=copies,
            exhibits=tuple(exhibits),
        )


def _without_effects(code: str, outcomes: dict[str, list[Outcome]]) -> list[Outcome]:
    """Return a check's outcomes without the faults that another explains. A suspicion never hides a finding."""
    own = outcomes[code]
    faults = [outcome for outcome in own if isinstance(outcome, Fault)]
    if not faults:
        return own
    others = [outcome for outcome in own if not isinstance(outcome, Fault)]
    proved = _proved(own)
    for cause in CAUSES[code]:
        found = outcomes.get(cause, [])
        is_suspected = any(isinstance(outcome, Suspicion) for outcome in found)
        if _proved(found) or (is_suspected and not proved):
            return [*others, effect_of(cause)]
    return [*(proved or faults), *others]  # Beside a finding, a suspicion of the same fault would add nothing.


def _proved(outcomes: list[Outcome]) -> list[Fault]:
    return [outcome for outcome in outcomes if isinstance(outcome, Fault) and not isinstance(outcome, Suspicion)]


def _notes_on_used_iterators(evidence: Evidence) -> list[str]:
    return [
        f"The {data.mode} data is an iterator that cannot start again, and checking has used "
        f"{'it up' if data.first.complete else 'part of it'}. Give a function that makes it anew."
        for data in evidence.read
        if data.used_up
    ]
