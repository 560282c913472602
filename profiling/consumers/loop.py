"""A training loop of the user's own as a consumer: a step is to hand it a batch, and wait until it asks again."""

import collections
import copy
import queue
import statistics
import sys
import time
from collections.abc import Callable, Iterable, Mapping, MutableMapping
from pathlib import Path

import numpy as np

from dsource.elements import is_a
from dsource.explain import explain, quote_line
from dsource.nest import Element
from dsource.pipeline.python.batches import Batches
from dsource.profiling.consumers.base import Consumer, StepError
from dsource.usercode import Line

# Past this, validation and the like are timed as steps, so that a profile still ends.
_MOST_SKIPPED_SECONDS = 20.0
# Listing JAX's arrays takes time, so quick steps are queued in groups that last about this long.
_GROUP_SECONDS, _LARGEST_GROUP = 0.02, 64
_TIMING_SECONDS = 0.3
_MOST_PARTS = 16  # A longer list holds values, such as file names.


class QueuedWork:
    """What JAX, PyTorch and TensorFlow have queued on their devices, in those of them that are imported."""

    def __init__(self) -> None:
        self._arrays: list[Element] = []
        self._group, self._steps_left = 1, 0
        self._group_started = time.perf_counter()

    def wait(self) -> None:
        """Wait until all of it is done."""
        _wait_for(_jax_arrays())
        self._arrays, self._steps_left = [], 0
        torch, tensorflow = sys.modules.get("torch"), sys.modules.get("tensorflow")
        if torch and torch.cuda.is_initialized():
            for index in filter(torch.cuda.memory_allocated, range(torch.cuda.device_count())):
                torch.cuda.synchronize(index)
        elif torch and torch.backends.mps.is_available():
            torch.mps.synchronize()
        if tensorflow and tensorflow.config.get_visible_devices("GPU"):
            tensorflow.test.experimental.sync_devices()

    def keep_short(self) -> None:
        """Call it after each step. JAX would queue dozens of steps, however long each takes."""
        self._steps_left -= 1
        if self._steps_left > 0 or "jax" not in sys.modules:
            return
        earlier, self._arrays = self._arrays, _jax_arrays()
        _wait_for(earlier)
        now = time.perf_counter()
        if earlier and now - self._group_started < _GROUP_SECONDS:
            self._group = min(2 * self._group, _LARGEST_GROUP)
        elif now - self._group_started > 4 * _GROUP_SECONDS:
            self._group = max(self._group // 2, 1)
        self._steps_left, self._group_started = self._group, now


def _jax_arrays() -> list[Element]:
    jax = sys.modules.get("jax")
    return jax.live_arrays() if jax else []


def _wait_for(arrays: list[Element]) -> None:
    for array in arrays:
        if not array.is_deleted():  # A later step has taken its buffer.
            array.block_until_ready()


class LoopConsumer(Consumer):
    """Two threads use it: the one that measures, and the loop's. `example` is a batch that the loop has had."""

    class Released(Exception):
        """No more steps are wanted for now."""

    def __init__(self, line: Line, example: Element, notes: tuple[str, ...] = ()) -> None:
        self.name, self.notes = loop_name(line), notes
        self.has_ended = False
        self._line, self._example = line, example
        self._batches: queue.SimpleQueue[Element] = queue.SimpleQueue()
        self._outcomes: queue.SimpleQueue[StepError | None] = queue.SimpleQueue()
        self._queued = QueuedWork()
        self._steps = 1
        self._is_interlude = False
        self._recent: collections.deque[float] = collections.deque(maxlen=64)
        self._skipped = 0.0

    # For the thread that measures.

    def step(self, batch: Element) -> None:
        start, self._is_interlude = time.perf_counter(), False
        self._steps += 1
        self._batches.put(with_new_containers(self.place(batch)))
        error = self._outcomes.get()
        if error:
            self._outcomes.put(error)
            raise error
        self._queued.keep_short()
        if not self._is_interlude:
            self._recent.append(time.perf_counter() - start)
        elif self._recent and self._skipped < _MOST_SKIPPED_SECONDS:
            self._queued.wait()
            self._skipped += max(0.0, time.perf_counter() - start - statistics.median(self._recent))

    def synchronize(self) -> None:
        self._queued.wait()

    def step_clock(self, clock: Callable[[], float]) -> Callable[[], float]:
        return lambda: clock() - self._skipped

    def place(self, batch: Element) -> Element:
        return _in_types_of(self._example, batch)

    def feed(self, batches: Iterable[Element]) -> Iterable[Element]:
        if isinstance(batches, Batches):
            return batches.unconverted()
        return batches

    def time_step(self) -> float:
        """Return the seconds that a step takes on the example."""
        clock = self.step_clock(time.perf_counter)
        self.step(self._example)
        self.synchronize()
        start, count = clock(), 0
        while count < 2 or clock() - start < _TIMING_SECONDS:
            self.step(self._example)
            count += 1
        self.synchronize()
        return (clock() - start) / count

    def release(self) -> None:
        self._batches.put(self.Released)

    # For the loop's thread.

    def take_batch(self) -> Element:
        batch = self._batches.get()
        if batch is self.Released:
            raise self.Released
        return batch

    def finish_step(self) -> None:
        self._outcomes.put(None)

    def mark_interlude(self) -> None:
        """Say that this step also validates or ends an epoch. It then counts for no more than a usual one."""
        self._is_interlude = True

    def end(self, error: BaseException | None) -> None:
        """Say that the loop has been left."""
        self.has_ended = True
        if isinstance(error, Exception):
            message = f"The loop failed at step {self._steps:,}. {explain(error)}"
            if self._steps > 1:
                message += "\ndsource runs it as one endless epoch. If it cannot, name its data as FILE:NAME."
        else:
            message = (
                f"The loop ended at step {self._steps:,}, too soon to time it.\n{quote_line(*self._line)}\n"
                "Let it run for longer, or name its data as FILE:NAME."
            )
        self._outcomes.put(StepError(message))


def loop_name(line: Line) -> str:
    return f"the loop at {Path(line.file).name}:{line.number}"


def with_new_containers(batch: Element) -> Element:
    """Return the same arrays in a new list or dict, since a loop may take its batch apart."""
    if isinstance(batch, list | MutableMapping):
        return copy.copy(batch)
    return batch


def _in_types_of(example: Element, batch: Element) -> Element:
    """Return a NumPy batch as its loader gave it. A part that cannot be turned back is taken from `example`."""
    if isinstance(example, MutableMapping) and isinstance(batch, Mapping) and example.keys() == batch.keys():
        result = copy.copy(example)
        for key in example:
            result[key] = _in_types_of(example[key], batch[key])
        return result
    if (
        isinstance(example, tuple | list)
        and isinstance(batch, tuple | list)
        and len(example) == len(batch) <= _MOST_PARTS
    ):
        parts = map(_in_types_of, example, batch)
        if hasattr(example, "_fields"):
            return type(example)(*parts)
        return type(example)(parts)
    # A distributed batch is shared out only as the loop takes it.
    if type(batch) is type(example) or is_a(example, "tensorflow", "DistributedValues"):
        return batch
    if isinstance(batch, np.ndarray) and is_a(example, "torch", "Tensor"):
        return sys.modules["torch"].as_tensor(batch, dtype=example.dtype, device=example.device)
    if isinstance(batch, np.ndarray) and is_a(example, "tensorflow", "Tensor"):
        return sys.modules["tensorflow"].constant(batch)
    if isinstance(batch, np.ndarray) and is_a(example, "jax", "ArrayImpl"):
        return sys.modules["jax"].device_put(batch, example.sharding)
    return example
