"""What a rehearsal saw: loops inside loops, and the time and the stacks of each of their rounds. Times are seconds."""

from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass, field
from types import CodeType
from typing import Any, Literal, NamedTuple

from dsource.profiling.measure.slow_modes import Switch
from dsource.profiling.rehearsal.hooks import Site
from dsource.profiling.rehearsal.steps import Step
from dsource.profiling.reports.profile import AccountPart
from dsource.usercode import Line

# Who runs a loop: the user's own code, a trainer that dsource knows, or some library that reads a loader or steps.
Runner = Literal["user", "trainer", "loader", "steps"]


class Sample(NamedTuple):
    """A stack, from the outside in: each frame's code, and the instruction that it is at."""

    codes: tuple[CodeType, ...]
    offsets: tuple[int, ...]
    seconds: float  # since the sample before
    is_fine: bool
    is_device_busy: bool = False  # with steps that were queued earlier


@dataclass(eq=False, slots=True)
class Time:
    """Time by the clock, and the samples that tell how it was spent."""

    seconds: float = 0.0
    samples: list[Sample] = field(default_factory=list)


@dataclass(eq=False, slots=True)
class Round:
    """One turn of a loop, or one run of a block."""

    fetch: Time = field(default_factory=Time)  # getting its item, or a batch
    body: Time = field(default_factory=Time)  # without what is `inner`
    inner: list["Loop | Block"] = field(default_factory=list)
    is_finely_sampled: bool = False  # which slows it a little
    is_trial: bool = False  # something was changed in it, so its times are not the script's

    @property
    def own_seconds(self) -> float:
        return self.fetch.seconds + self.body.seconds


@dataclass(eq=False)
class Block:
    """Code that a loop runs now and then, or a trainer's call that is known to evaluate or to save."""

    site: Hashable
    part: AccountPart | None = None
    line: Line | None = None  # to blame for it, if that is not where it is called
    name: str = ""
    lines: tuple[Line, ...] = ()  # the user's calls that led here, from the outside in
    round: Round = field(default_factory=Round)
    steps: bool = False
    inner_length: float | None = None  # as for a Loop
    has_failed: bool = False  # when it was run early


@dataclass(eq=False)
class Check:
    """A condition such as `step % 500 == 0`, as one pass of a loop has tested it."""

    period: float | None  # None for once in each pass
    remainder: int = 0
    first: int | None = None  # of the counter; a trainer gives none
    latest: int | None = None
    stride: int | None = None
    is_regular: bool = True  # the counter has always moved by its stride
    tests: int = 0
    hits: int = 0  # of its own accord
    runs: int = 0  # of its block
    was_forced: bool = False
    outer: "Check | None" = None  # whose block holds this condition
    shares_counter: bool = False  # with that one

    def count(self, counter: int | None, *, is_hit: bool) -> None:
        self.tests += 1
        self.hits += is_hit
        if counter is None or self.latest is None:
            self.first = counter
        elif self.stride is None:
            self.stride = counter - self.latest
        else:
            self.is_regular &= self.stride == counter - self.latest
        self.latest = counter


@dataclass(eq=False)
class Limit:
    """A comparison that ends a loop, such as `step < 5000`: how far off that end was when first and last tested."""

    first: "Distance"
    latest: "Distance"


class Distance(NamedTuple):
    left: float
    round: int
    clock: float


@dataclass
class StepFacts:
    """What was seen at the steps of one loop, in all its passes."""

    switches: list[Switch] = field(default_factory=list)
    eager: Step | None = None  # a gradient that was taken without the library's compiler
    is_traced: bool = False
    line: Line | None = None


@dataclass(eq=False)
class KerasFit:
    model: Any
    arguments: Mapping[str, Any]  # by name


@dataclass(eq=False)
class Loop:
    """One pass: all the rounds from entering a loop to leaving it."""

    site: Hashable
    lines: tuple[Line, ...]  # the user's calls that led here, from the outside in; the last is the loop's own
    runner: Runner
    parent: "Loop | None"
    block: Block | None  # the innermost one between it and its parent
    length: float | None = None  # the rounds that it would have, where that is known
    inner_length: float | None = None  # of the loops that a trainer runs directly inside it
    rounds: list[Round] = field(default_factory=list)
    ending: Round = field(default_factory=Round)
    uncounted: int = 0  # rounds that were too many and too quick to keep apart from the last
    warm_up: int = 0  # rounds before its first step, where those are many, as when an agent first only explores
    is_open: bool = True
    is_ending: bool = False  # it has run out or been cut, and takes no further round
    is_cut: bool = False
    has_tail: bool = False  # it was left from inside, so its last round also holds what came after it
    steps: bool = False  # a gradient or an update was seen directly in it
    trains: bool = False  # in it or in a loop inside it
    cores_busy: float = 0.0  # of this process, from its second round on
    queued_share: float = 0.0  # of that time, in which its thread waited for a core
    calls_model: bool = False
    is_evaluation: bool = False
    checks: dict[Hashable, Check] = field(default_factory=dict)
    branches: dict[Site, bool] = field(default_factory=dict)  # whether each was ever taken
    limits: dict[Hashable, Limit] = field(default_factory=dict)
    taps: list[Any] = field(default_factory=list)  # that it has fetched from
    keras_fit: KerasFit | None = None

    @property
    def key(self) -> Hashable:
        """What all passes of this loop have in common, when they are reached by the same calls."""
        return self.site, self.lines

    @property
    def line(self) -> Line | None:
        return self.lines[-1] if self.lines else None

    def ancestors(self) -> Iterator["Loop"]:
        """Yield the loops around this one, from the inside out."""
        loop = self.parent
        while loop:
            yield loop
            loop = loop.parent


def loops_in(round: Round) -> Iterator[Loop]:
    """Yield the loops directly inside it, those in its blocks included."""
    for inner in round.inner:
        if isinstance(inner, Loop):
            yield inner
        else:
            yield from loops_in(inner.round)


def all_loops(rounds: list[Round]) -> Iterator[Loop]:
    """Yield the loops at any depth, each before those inside it."""
    for round in rounds:
        for loop in loops_in(round):
            yield loop
            yield from all_loops([*loop.rounds, loop.ending])
