"""`check`: open each mode, watch its epochs, and run every check over the evidence."""

import dataclasses
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

from tqdm import tqdm

from dsource.elements import is_a, is_tf_dataset
from dsource.errors import DsourceError
from dsource.inputs import Source, as_source, checked_batch_size
from dsource.machine import memory_limit
from dsource.pipeline.tfdata.hooks import watch_call_sites
from dsource.profiling.audit import checks  # noqa: F401
from dsource.profiling.audit.epoch import EpochReader
from dsource.profiling.audit.evidence import Evidence, Training, open_evidence
from dsource.profiling.audit.registry import CHECKS, GRAPH_CHECKS, CannotTell, Fault, Remark, Suspicion
from dsource.profiling.render.audit import audit_text
from dsource.profiling.reports.audit import Exhibit, Skipped
from dsource.profiling.reports.record import Finding
from dsource.profiling.results import Audit
from dsource.reading import DEFAULT_TIMEOUT
from dsource.units import to_seconds

if TYPE_CHECKING:
    import keras

MAX_EXAMPLES, DURATION = 200_000, 10.0
# For the caches, buffers and batches of all modes together.
_MOST_BYTES = 2 * 10**9


def check(
    data: object,
    *,
    batch_size: int | None = None,
    validation_data: object = None,
    model: "keras.Model | None" = None,
    ignore: Iterable[str] = (),
    strict: bool = False,
    max_examples: int = MAX_EXAMPLES,
    duration: float | str = DURATION,
    timeout: float | str = DEFAULT_TIMEOUT,
    progress: bool = False,
) -> Audit:
    """Find data that is silently wrong, from the graph of stages and two epochs of each mode.

    Args:
        data: A DataSource, a data set, or a function that builds one. A bare data set is the train mode.
        batch_size: For a source, 32 by default. A bare data set keeps its own batches.
        validation_data: The eval mode, for data that has none of its own.
        model: The Keras model that takes the data, for the checks that compare the two. It is left as it is.
        ignore: The codes of checks to leave out.
        strict: Whether a suspicion, and not only a finding, makes the audit count as `failed`.
        max_examples: The most to read in one epoch.
        duration: The longest to read one epoch, in seconds or as text such as `2m`.
        timeout: The longest to wait for one batch.
    """
    if model is not None and not is_a(model, "keras", "Model"):
        raise DsourceError(f"model must be a Keras model, not a {type(model).__name__}. Leave it out for any other.")
    options = Options(
        checked_batch_size(batch_size), known_codes(ignore), max_examples, duration, timeout, progress, strict
    )
    with watch_call_sites():
        source = as_source(data, validation_data=validation_data)
    return audit(source, getattr(data, "__name__", type(data).__name__), options, Training(model))


def assert_sound(data: object, **options: Any) -> Audit:
    """Run `check` for a test suite, and raise AssertionError with the whole report if the audit has failed."""
    __tracebackhide__ = True
    result = check(data, **options)
    if result.failed:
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
    strict: bool


def known_codes(codes: Iterable[str]) -> tuple[str, ...]:
    asked = [codes] if isinstance(codes, str) else list(codes)
    for code in asked:
        if code not in CHECKS:
            raise DsourceError(f"There is no check called {code!r}. The codes are: {', '.join(CHECKS)}.")
    return tuple(code for code in CHECKS if code in asked)


def audit(source: Source, target: str, options: Options, training: Training) -> Audit:
    """Check a source, and return the report."""
    if isinstance(options.max_examples, bool) or not isinstance(options.max_examples, int) or options.max_examples < 1:
        raise DsourceError(f"max_examples must be a positive whole number, not {options.max_examples!r}.")
    duration, timeout = to_seconds(options.duration), to_seconds(options.timeout)
    allowance = min(_MOST_BYTES, memory_limit()[0] // 8)
    with tqdm(unit=" examples", unit_scale=True, leave=False, disable=None if options.progress else True) as bar:
        reader = EpochReader(options.max_examples, duration, allowance, bar.update)
        with open_evidence(source, options.batch_size, timeout, reader, training) as evidence:
            for data in evidence.modes.values():
                bar.set_description(f"Reading {data.mode}")
                data.watch()
            return _judge(evidence, target, options, bar.set_description)


def _judge(evidence: Evidence, target: str, options: Options, announce: Callable[[str], None]) -> Audit:
    findings: list[Finding] = []
    suspicions: list[Finding] = []
    exhibits: list[Exhibit] = []
    skipped: list[Skipped] = []
    passed = []
    notes = _notes_on_used_iterators(evidence)
    hides_stages = is_tf_dataset(getattr(evidence.train.root.dataset, "original", None))
    for code, find in CHECKS.items():
        if code in options.ignore:
            continue
        announce(f"Checking {code}")
        outcomes = list(find(evidence))
        if hides_stages and code in GRAPH_CHECKS and not outcomes:
            outcomes.append(CannotTell("the pipeline's stages cannot be seen on this version of TensorFlow"))
        faults = [fault for fault in outcomes if isinstance(fault, Fault)]
        proved = [fault for fault in faults if not isinstance(fault, Suspicion)]
        if proved:  # A suspicion of the same fault would add nothing.
            findings += _findings(code, proved, evidence)
        else:
            suspicions += _findings(code, faults, evidence)
        pictures = [fault.picture for fault in proved or faults if fault.picture]
        exhibits += [Exhibit(code=code, caption=picture.caption, png=picture.png) for picture in pictures[:1]]
        skipped += [Skipped(code=code, reason=doubt.reason) for doubt in outcomes if isinstance(doubt, CannotTell)]
        notes += [remark.text for remark in outcomes if isinstance(remark, Remark)]
        if all(isinstance(outcome, Remark) for outcome in outcomes):
            passed.append(code)
    return Audit(
        target=target,
        findings=tuple(findings),
        suspicions=tuple(suspicions),
        strict=options.strict,
        exhibits=tuple(exhibits),
        readings=tuple(data.reading() for data in evidence.read),
        passed=tuple(passed),
        skipped=tuple(dict.fromkeys(skipped)),
        ignored=options.ignore,
        notes=tuple(notes),
    )


def _findings(code: str, faults: list[Fault], evidence: Evidence) -> list[Finding]:
    """Return the faults with their lines. A stage that several modes run is reported once."""
    findings: dict[object, Finding] = {}
    for fault in faults:
        data = evidence.modes[fault.mode]
        if not (data.pipeline.shows_stages or data.root.inputs):
            fault = dataclasses.replace(fault, stage=None)
        finding = fault.finding(code, data.inputs.defined_at or evidence.training.call)
        # One map may break a spec in several ways.
        is_placed = (fault.stage or fault.line) and finding.line
        if isinstance(fault, Suspicion) or (is_placed and code != "spec-mismatch"):
            findings.setdefault((finding.file, finding.line), finding)
        else:
            findings.setdefault(finding, finding)
    return list(findings.values())


def _notes_on_used_iterators(evidence: Evidence) -> list[str]:
    return [
        f"The {data.mode} data is an iterator that cannot start again, and checking has used "
        f"{'it up' if data.first.complete else 'part of it'}. Give a function that makes it anew."
        for data in evidence.read
        if data.used_up
    ]
