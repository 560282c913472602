"""What `profile` asks of a data library."""

import abc
import contextlib
import importlib.util
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

from dsource import elements, nest
from dsource.errors import DsourceError
from dsource.inputs import Inputs
from dsource.nest import Batch, Element
from dsource.pipeline.lengths import finite_length
from dsource.pipeline.stage import Stage
from dsource.profiling.reports.profile import Choke, StageReport
from dsource.usercode import Line

T = TypeVar("T")

FOR_ARRAYS = (
    "Each batch is copied out of the arrays. Keep them in a small dtype, such as uint8, and cast in the model. "
    "If the rows are small, raise batch_size.",
)


@dataclass(frozen=True)
class Blame:
    stages: tuple[StageReport, ...]
    choke: Choke | None
    filling_ms: float | None = None


@dataclass(frozen=True)
class InputTime:
    """How the pipeline ran with no step to feed."""

    ms: float  # for a batch
    cores_busy: float
    includes_start: bool  # the wait for an epoch's first batch is spread over `ms`
    is_even: bool = False  # no batch took much longer than the others


@dataclass(frozen=True)
class Remedy:
    """The user's line behind a waste, and a fix in the library's terms that can be typed as it stands."""

    line: Line | None
    fix: str


@dataclass(frozen=True)
class Pause(Remedy):
    """The remedy for the wait before each epoch's first batch."""

    # Whether batches are made meanwhile, as when a shuffle buffer fills. The fix then only moves that work.
    is_early_work: bool = False


def line_of(stage: Stage) -> Line | None:
    """Return the line that built the stage, if it is known and the user's."""
    if stage.site is None or not stage.site.is_users:
        return None
    return Line(stage.site.file, stage.site.line)


class Probe(abc.ABC):
    """Gives the batches to time, and then looks inside their making. Its methods that read belong inside `run`."""

    read_ahead_advice = "The data alone is fast enough, but is made only when the step asks. Make it in the background."
    in_the_loader = "where the batches are made"  # where work on the examples belongs, in the library's terms

    def __init__(self, inputs: Inputs) -> None:
        self.inputs = inputs
        self.notes: list[str] = []  # for the report
        self.is_batched = True
        self.may_be_filling = False  # a cache slows the batches until a whole epoch has been read
        self.has_independent_passes = False  # a pass may start while the last one is still being closed
        self.steps_to_warm_up: int | None = None  # a cache that is not full after this many batches is timed cold

    def run(self, read: Callable[[], T]) -> T:
        """Return `read()`, run by the one reader. A stall or an error names the user's line."""
        with self.inputs.explaining_errors():
            return self.inputs.run(read)

    def prepare(self, seconds: float, *, needs_batches: bool) -> Iterable[Element]:
        """Return the batches to time, which run as they will from the second epoch on. It may read for `seconds`."""
        return self.inputs.batches

    @abc.abstractmethod
    def blame(self, seconds: float, alone: InputTime) -> Blame:
        """Time the stages for about `seconds`, and name the slowest."""

    def time_epoch_end(self) -> float:
        """Return the seconds that a hook at an epoch's end takes. It is asked if no epoch was read that far."""
        return 0.0

    def blame_epoch_start(self, pause: float) -> Pause | None:
        """Return the line and the fix for a wait of `pause` seconds before each epoch's first batch.

        It is called after `blame`, and only if the wait matters. It may start an epoch, to see where the time goes.
        None means that the wait is the library's usual one.
        """
        fix = "Do this setting-up once, and not in every epoch, or read all epochs through one iterator."
        return Pause(line_of(self.inputs.root.trunk()[0]), fix)

    def blame_shapes(self, lengths: Sequence[int]) -> Remedy:
        """Return the line that shapes the batch, and how to pad each batch to the next of a few `lengths`.

        With no `lengths` the batches hold too much padding, and the fix pads each to its own longest example.
        """
        fix = "Pad each batch only to the length of its own longest example."
        if lengths:
            fix = f"Pad each batch to the next of the lengths {list(lengths)}, so that the step compiles once for each."
        return Remedy(line_of(self.inputs.root), fix)

    @abc.abstractmethod
    def count_examples(self, observed: int | None) -> int | None:
        """Return an epoch's examples. `observed` is how many the timed batches held, if their end was reached."""

    def batches_per_epoch(self) -> int | None:
        """Return how many timed batches an epoch has, if that is known without reading."""
        return finite_length(self.inputs.root)

    def instant_batches(self) -> Iterable[Element]:
        """Return endless data of the same library that costs nothing to make, but as much to ask for."""
        return itertools.repeat(None)

    def advise_overlap(self, advice: Sequence[str], *, competes: bool) -> tuple[str, ...]:
        """Return what replaces `advice` if the pipeline is fast enough by itself, and still holds the step up."""
        if not competes:
            return (self.read_ahead_advice, *advice[:2])
        # The first advice is shown alone as the fix, so it must also say what to do.
        reason = "The pipeline and the model share the cores, so only less work helps, not more parallelism."
        return (" ".join([reason, *advice[:1]]), *advice[1:2])


def require_tracer() -> None:
    if not importlib.util.find_spec("tensorflow"):
        raise DsourceError("A trace is made by TensorFlow's profiler. Install tensorflow, or leave out --trace.")


@contextlib.contextmanager
def traced_to(path: str) -> Iterator[None]:
    """Write a trace of the block for Perfetto."""
    from dsource.pipeline.tfdata.trace import record

    with record(devices=True) as trace:
        yield
    trace.write_chrome(path)


def dense_bytes(batch: Batch) -> int:
    """Return the size of the dense numeric leaves, which are what a device is sent."""
    arrays = [leaf for leaf in nest.flatten(elements.to_numpy(batch)) if hasattr(leaf, "nbytes")]
    return sum(array.nbytes for array in arrays if array.dtype.kind != "O")
