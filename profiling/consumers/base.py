"""The duties of a consumer, and the simplest one."""

import abc
import contextlib
import re
import time
from collections.abc import Iterable, Iterator

from dsource.errors import DsourceError
from dsource.explain import explain
from dsource.nest import Batch, Element
from dsource.profiling.reports.profile import StepParts
from dsource.units import format_ms

# Keras raises an error of its own for one in a layer, in which the backend's is only text.
_OUT_OF_MEMORY = re.compile(r"MemoryError|ResourceExhausted|RESOURCE_EXHAUSTED|[Oo]ut of memory|can't allocate memory")


def misfit(error: Exception) -> DsourceError:
    """Return a short error for one that a step raised, as opposed to the pipeline."""
    if _OUT_OF_MEMORY.search(f"{type(error).__name__} {error}"):
        return DsourceError(
            "The step ran out of memory. Use a smaller batch, or end other programs that use the device. "
            f"{explain(error)}"
        )
    return DsourceError(f"The model does not fit the data. {explain(error)}")


class StepTaker:
    """What a report says of whatever took the steps."""

    name: str
    backend: str | None = None
    device: str | None = None  # such as `gpu:0`
    has_own_memory = False  # whether batches must be copied to the device
    prefetch_advice = ""  # how to hide that copy
    notes: tuple[str, ...] = ()  # for the report

    def peak_bytes(self) -> int | None:
        return None


class Consumer(StepTaker, abc.ABC):
    """Takes steps when dsource asks it to."""

    @abc.abstractmethod
    def step(self, batch: Batch) -> None:
        """Start one step. It may still be running on return, but the one before it is done."""

    def synchronize(self) -> None:
        """Wait until the device has finished all that was started."""

    def on_host(self, batch: Batch) -> Element:
        """Return a NumPy batch in the form in which a pipeline would deliver it."""
        return batch

    def uncopied(self, batch: Batch) -> Element:
        """Return a batch from `on_host` as if it were new, so that it has to be copied to the device again."""
        return batch

    def place(self, batch: Batch) -> Element:
        """Return a batch from `on_host`, on the device."""
        return batch

    def is_placed(self, batch: Batch) -> bool:
        """Return whether a batch from `feed` is on the device already."""
        return False

    def wait_for(self, batch: Batch) -> None:
        """Wait until a batch from `place` has arrived."""
        self.synchronize()

    def feed(self, batches: Iterable[Element]) -> Iterable[Element]:
        """Return `batches` as `fit` would read them."""
        return batches

    def instant_feed(self, batches: Iterable[Element]) -> Iterable[Element]:
        """Return what is as quick to fetch from as a `feed` can be, given batches that cost nothing to make."""
        return batches

    def fetch(self, iterator: Iterator[Element]) -> Element:
        return next(iterator)

    def borrowing(self) -> contextlib.AbstractContextManager[object]:
        """Return a block that undoes the steps in it. Steps are taken only there, and on one thread."""
        return contextlib.nullcontext()

    def split_step(self, batch: Batch, step_ms: float) -> StepParts | None:
        """Return how `step_ms` divides into the forward pass, the backward pass and the update, if it can tell."""
        return None


class WaitingConsumer(Consumer):
    """A stand-in for an accelerator, which takes a fixed time for each step, and no CPU."""

    def __init__(self, seconds: float) -> None:
        self.name = f"a {format_ms(seconds * 1000)} step"
        self._seconds = seconds

    def step(self, batch: Batch) -> None:
        time.sleep(self._seconds)
