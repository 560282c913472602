"""`check`: build each mode, watch its epochs, and run every check over the evidence."""

import dataclasses
from collections.abc import Callable, Iterable
from typing import Any

from tqdm import tqdm

from dsource.errors import DsourceError
from dsource.inputs import as_source
from dsource.pipeline.tfdata.hooks import watch_call_sites
from dsource.profiling.audit import checks  # noqa: F401
from dsource.profiling.audit.evidence import Evidence, build_evidence
from dsource.profiling.audit.reader import Reader
from dsource.profiling.audit.registry import CHECKS, CannotTell, Fault, Place
from dsource.profiling.reports.audit import Skipped
from dsource.profiling.reports.record import Finding
from dsource.profiling.results import Audit
from dsource.profiling.watchdog import supervised
from dsource.source import DataSource, checked_batch_size
from dsource.units import to_seconds

MAX_EXAMPLES, DURATION, TIMEOUT = 200_000, 10.0, 60.0


def check(
    data: Any,
    *,
    batch_size: int | None = None,
    validation_data: Any = None,
    ignore: Iterable[str] = (),
    max_examples: int = MAX_EXAMPLES,
    duration: float | str = DURATION,
    timeout: float | str = TIMEOUT,
    progress: bool = False,
) -> Audit:
    """Find data that is silently wrong, from the stage tree and two epochs of each mode.

    Args:
        data: A DataSource, a data set, or a function that builds one. A bare data set is the train mode.
        batch_size: For a source, 32 by default. A bare data set keeps its own batches.
        validation_data: The eval mode, for data that has none of its own.
        ignore: The codes of checks to leave out.
        max_examples: The most to read in one epoch.
        duration: The longest to read one epoch, in seconds or as text such as `2m`.
        timeout: The longest to wait for one batch.
    """
    options = Options(checked_batch_size(batch_size), known_codes(ignore), max_examples, duration, timeout, progress)
    with watch_call_sites():
        source = as_source(data, validation_data=validation_data)
    return audit(source, getattr(data, "__name__", type(data).__name__), options)


def assert_sound(data: Any, **options: Any) -> Audit:
    """`check` for a test suite: raise AssertionError with the whole report if there are findings."""
    __tracebackhide__ = True
    result = check(data, **options)
    if result.findings:
        from dsource.profiling.render.audit import audit_text

        raise AssertionError(audit_text(result))
    return result


@dataclasses.dataclass(frozen=True)
class Options:
    batch_size: int | None
    ignore: tuple[str, ...]
    max_examples: int
    duration: float | str
    timeout: float | str
    progress: bool


def known_codes(codes: Iterable[str]) -> tuple[str, ...]:
    asked = [codes] if isinstance(codes, str) else list(codes)
    for code in asked:
        if code not in CHECKS:
            raise DsourceError(f"There is no check called {code!r}. The codes are: {', '.join(CHECKS)}.")
    return tuple(code for code in CHECKS if code in asked)


def audit(source: DataSource, target: str, options: Options, *, fit_call: Place | None = None) -> Audit:
    """`fit_call` is where a script hands this data to `fit`, which shows that it is meant for training."""
    if isinstance(options.max_examples, bool) or not isinstance(options.max_examples, int) or options.max_examples < 1:
        raise DsourceError(f"max_examples must be a positive whole number, not {options.max_examples!r}.")
    duration, timeout = to_seconds(options.duration), to_seconds(options.timeout)
    with watch_call_sites():
        evidence = build_evidence(source, options.batch_size, for_training=fit_call is not None)
    for data in evidence.modes.values():
        data.place = data.place if data.place[0] else fit_call or data.place
    reading = [evidence.train]

    def work(pulse: Callable[[], None]) -> Audit:
        reader = Reader(options.max_examples, duration, timeout, pulse, bar.update)
        shared: dict[int, Any] = {}
        for data in evidence.modes.values():
            data.open(reader)
            pulse()
        for data in evidence.modes.values():
            reading[0] = data
            bar.set_description(f"Reading {data.mode}")
            data.watch(shared)
        return _judge(evidence, target, options.ignore, bar.set_description)

    def diagnose() -> str:
        if reading[0].root is None:
            return f"The {reading[0].mode} data was being read."
        from dsource.pipeline.tfdata.stalls import diagnose_stall

        return diagnose_stall(reading[0].root)

    with tqdm(unit=" examples", unit_scale=True, leave=False, disable=None if options.progress else True) as bar:
        return supervised(work, timeout=timeout, diagnose=diagnose)


def _judge(evidence: Evidence, target: str, ignore: tuple[str, ...], announce: Callable[[str], None]) -> Audit:
    findings: dict[tuple[Any, ...], Finding] = {}
    skipped: list[Skipped] = []
    passed = []
    notes = [
        f"The {data.mode} data is an iterator that cannot start again, and checking has used "
        f"{'it up' if data.first.complete else 'part of it'}. Give a function that makes it anew."
        for data in evidence.read
        if data.used_up
    ]
    for code, find in CHECKS.items():
        if code in ignore:
            continue
        announce(f"Checking {code}")
        before = len(findings), len(skipped)
        for outcome in find(evidence):
            if isinstance(outcome, Fault):
                finding = outcome.finding(code, evidence.modes[outcome.mode].place)
                # A line that several modes run is reported once.
                same_line = (code, finding.file, finding.line) if outcome.stage and finding.line else None
                findings.setdefault(same_line if code != "spec-mismatch" and same_line else (finding,), finding)
            elif isinstance(outcome, CannotTell):
                skipped.append(Skipped(code=code, reason=outcome.reason))
            else:
                notes.append(outcome.text)
        if before == (len(findings), len(skipped)):
            passed.append(code)
    return Audit(
        target=target,
        findings=tuple(findings.values()),
        readings=tuple(data.reading() for data in evidence.read),
        passed=tuple(passed),
        skipped=tuple(dict.fromkeys(skipped)),
        ignored=ignore,
        notes=tuple(notes),
    )
