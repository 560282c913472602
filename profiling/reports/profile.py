"""The result of `profile`. Times are milliseconds per batch."""

from dataclasses import dataclass, field
from typing import Literal

from dsource.profiling.reports.record import Finding, Record

Verdict = Literal["input-bound", "compute-bound", "inconclusive", "input-only"]
Cause = Literal["cpu", "gil", "io", "overhead"]
WasteKind = Literal[
    "input", "epoch-start", "recompile", "padding", "preprocessing", "validation", "callback", "loop", "slow-mode"
]
AccountPart = Literal["start-up", "compile", "input", "step", "validation", "callback", "loop", "other"]


@dataclass(frozen=True, kw_only=True)
class StepTimes:
    real: float | None = None  # the step, fed by the pipeline
    dummy: float | None = None  # the step, on a batch that is already on the device
    input: float  # the pipeline alone
    host: float | None = None  # the step, on a dummy batch in host memory; only with a separate device


@dataclass(frozen=True, kw_only=True)
class StageReport:
    """One call in the user's code. A profile lists them in the order that data flows."""

    id: int
    feeds: int | None  # the id of the stage that reads this one
    inner: bool = False  # built inside the function of an interleave or flat_map
    stage: str  # what the user called: `map`, `image_dataset_from_directory`
    function: str | None = None
    file: str | None = None
    line: int | None = None
    source: str | None = None  # the text of that line
    own_ms: float | None = None  # summed over its threads; None if it was never seen running
    parallelism: int = 1
    load_ms: float | None = None  # own time over the calls that can really overlap; the largest is the choke point
    elements: float | None = None  # produced per batch
    bytes: float | None = None  # produced per batch


@dataclass(frozen=True, kw_only=True)
class Part:
    """A share of the choking stage's time."""

    kind: Literal["layer", "op", "line", "stage"]
    name: str
    share: float
    file: str | None = None
    line: int | None = None


@dataclass(frozen=True, kw_only=True)
class Choke:
    stage: str
    function: str | None
    file: str | None
    line: int | None
    cause: Cause
    source: str | None = None
    stage_id: int | None = None  # None if the choke point is the copy to the device
    parts: tuple[Part, ...] = ()
    advice: tuple[str, ...] = ()

    @classmethod
    def at(cls, stage: StageReport, cause: Cause, parts: tuple[Part, ...], advice: tuple[str, ...]) -> "Choke":
        place = {name: getattr(stage, name) for name in ("stage", "function", "file", "line", "source")}
        return cls(**place, stage_id=stage.id, cause=cause, parts=parts, advice=advice)


@dataclass(frozen=True, kw_only=True)
class Waste:
    """Time that training could do without, and the user's line that spends it."""

    kind: WasteKind
    share: float  # of all the training without the start-up, which removing it would save
    file: str | None = None
    line: int | None = None
    source: str | None = None  # the text of that line
    fix: str
    rank: int | None = None  # the process that has it; None if there is only one, or all have it


@dataclass(frozen=True, kw_only=True)
class AccountRow:
    """Where a part of the whole run's time goes."""

    part: AccountPart
    share: float
    seconds: float | None  # None if the length of the run is unknown
    file: str | None = None
    line: int | None = None
    source: str | None = None  # the text of that line
    name: str | None = None  # of a callback
    rank: int | None = None  # in a merged profile, the process that spends far more on it than another


@dataclass(frozen=True, kw_only=True)
class FitShare:
    """One of a script's trainings: a call of a trainer, or a loop."""

    share: float  # of the whole run
    seconds: float | None
    steps: int | None  # in the whole run
    file: str | None = None
    line: int | None = None
    source: str | None = None
    is_profiled: bool = False  # the rest of the report describes this one


@dataclass(frozen=True, kw_only=True)
class Copy:
    """The host-to-device copy of one batch."""

    ms: float  # what it adds to a step
    bytes: int
    gigabytes_per_second: float  # of the copy alone


@dataclass(frozen=True, kw_only=True)
class StepParts:
    forward: float
    backward: float
    update: float


@dataclass(frozen=True, kw_only=True)
class Machine:
    backend: str | None = None  # of Keras; None without a model
    device: str | None = None
    device_name: str | None = None
    device_peak_bytes: int | None = None
    device_utilization: float | None = None  # 0 to 1, during real steps
    cores: int
    cores_busy: float | None = None  # during real steps, or while reading if there are none
    input_cpu_ms: float | None = None  # CPU time that one batch costs this process


@dataclass(frozen=True, kw_only=True)
class Scaling:
    """What it takes to keep `devices` fed at one step each `step_ms`."""

    step_ms: float
    devices: int
    cores: float
    workers: int  # copies of this pipeline, each as fast as the one measured


@dataclass(frozen=True, kw_only=True)
class ProfileRecord(Record):
    kind: Literal["profile"] = "profile"
    target: str
    mode: str
    consumer: str | None = None  # the model's name, or the wait that stood in for one
    rank: int | None = None  # of the process that was profiled; None once the ranks are merged
    ranks: int | None = None  # None for a process that runs alone
    slow_rank: int | None = None  # in a merged profile, the one that the others wait for
    run_seconds: float | None = None  # the forecast length of the whole script
    account: tuple[AccountRow, ...] = ()  # of a script, largest first; the shares add up to 1
    fits: tuple[FitShare, ...] = ()  # in the order that they run
    verdict: Verdict
    stall_fraction: float | None
    stall_interval: tuple[float, float] | None = None  # 95%
    max_speedup: float | None = None  # what a perfect pipeline would gain
    step_ms: StepTimes
    waiting_ms: float | None = None  # of real − dummy, the time spent waiting for a batch
    contention_ms: float | None = None  # of real − dummy, the step's slowdown from sharing cores or Python's lock
    copy: Copy | None = None
    step_parts: StepParts | None = None
    first_batch_ms: float
    filling_ms: float | None = None  # the input alone while a cache fills
    batch_size: int | None = None
    epoch_length: int | None = None  # examples
    stages: tuple[StageReport, ...]
    choke: Choke | None
    waste: tuple[Waste, ...] = ()  # largest first; only shares of 10% or more
    findings: tuple[Finding, ...] = ()
    notes: tuple[str, ...] = ()
    machine: Machine
    scaling: Scaling | None = None
    samples_ms: dict[str, tuple[float, ...]] = field(default_factory=dict)  # single steps, by StepTimes field
