"""Timing the iterator that feeds one `fit`. It lives no longer than that call, so the model is never touched."""

import math
from collections.abc import Callable

import keras

from dsource import keras_compat
from dsource.keras_compat import EpochSteps
from dsource.nest import Batch, Element
from dsource.profiling.monitor.ledger import Ledger
from dsource.profiling.monitor.overlap import Overlap

_HELD_UP_SECONDS = 0.002
_QUICKEST_COMPILATION_SECONDS = 0.01


class TraceWatch:
    """Notices the steps in which the train function is traced or compiled."""

    def __init__(self, model: keras.Model) -> None:
        self._count_traces = keras_compat.tracing_counter(model)
        self._traces = self._count_traces()
        self._compiles_each_shape = model.jit_compile and not model.run_eagerly
        self._seen_shapes: set[tuple[object, ...]] = set()

    def was_traced(self, batch: Batch, seconds: float, usual_seconds: float) -> bool:
        """Return whether the step on `batch`, which computed for `seconds`, was traced. `usual_seconds` may be NaN."""
        traces_before, self._traces = self._traces, self._count_traces()
        if self._compiles_each_shape and _shapes_of(batch) not in self._seen_shapes:
            self._seen_shapes.add(_shapes_of(batch))
            # XLA keeps no count. A new shape that ran at the usual speed was compiled by an earlier `fit`.
            if seconds > _QUICKEST_COMPILATION_SECONDS and not seconds < 1.5 * usual_seconds:
                return True
        return self._traces > traces_before


def _shapes_of(batch: Batch) -> tuple[object, ...]:
    if hasattr(batch, "shape"):
        return (tuple(batch.shape),)
    if isinstance(batch, dict):
        batch = list(batch.values())
    if isinstance(batch, tuple | list):
        return sum(map(_shapes_of, batch), ())
    return ()


class Feed:
    """Stands between Keras and its data, and books each step in `ledger`."""

    def __init__(self, traces: TraceWatch, overlap: Overlap | None, clock: Callable[[], float]) -> None:
        self.ledger = Ledger()
        self._traces = traces
        self._overlap = overlap
        self._clock = clock
        self._source: Element = None
        self._batch: Batch = None
        self._began = self._waiting = 0.0
        self._usual_computing = math.nan  # kept from one epoch to the next
        self._is_first_step = True

    def epoch(self, steps: EpochSteps) -> EpochSteps:
        """Return Keras' steps of one epoch, with this object in the place of their iterator."""
        # From now, not from the first step: Keras next drops the last epoch's pipeline, which can take a second.
        return self._timed(steps, began=self._clock())

    def _timed(self, steps: EpochSteps, began: float) -> EpochSteps:
        self._began, self._waiting = began, self._clock() - began
        try:
            while step := self._wait_for(next, steps, None):
                *batch_numbers, self._source = step
                yield *batch_numbers, self
                self._book_step()
            self._book_ending()
        finally:
            self.release()

    def release(self) -> None:
        """Let go of the pipeline, so that it can shut down."""
        self._source = self._batch = None
        if self._overlap is not None:
            self._overlap.forget()

    def __iter__(self) -> "Feed":
        return self

    def __next__(self) -> Element:
        try:
            self._batch = self._wait_for(next, self._source)
        except StopIteration:
            if self._batch is not None:
                self._book_step()
            self._book_ending()
            raise
        return self._batch

    def _wait_for(self, call: Callable[..., Element], *arguments: object) -> Element:
        """Make the call, and count its time as waiting."""
        start = self._clock()
        try:
            return call(*arguments)
        finally:
            end = self._clock()
            if self._overlap is None:
                self._waiting += end - start
            else:
                idle, lost = self._overlap.split(start, end)
                self._waiting += idle
                self._began += lost

    def _book_step(self) -> None:
        if self._batch is None:
            return
        now = self._clock()
        computing = now - self._began - self._waiting
        traced = self._traces.was_traced(self._batch, computing, self._usual_computing)
        if traced and not self._is_first_step:
            self.ledger.retraced_shapes.append(", ".join(map(str, _shapes_of(self._batch))))
        # Even an eager first step allocates and warms up.
        traced = traced or self._is_first_step
        if self._overlap is not None and traced:
            # The first run of a compiled step is slow too.
            self._overlap.finish()
            now = self._clock()
        elif self._overlap is not None:
            self._overlap.dispatched(now)
        self.ledger.add_step(self._waiting, now - self._began - self._waiting, traced=traced)
        if self.ledger.plain_steps:
            self._usual_computing = self.ledger.usual_computing
        self._began, self._waiting, self._batch, self._is_first_step = now, 0.0, None, False

    def _book_ending(self) -> None:
        if self._overlap is not None:
            self._overlap.finish()
        self._wait_for(self.release)
        now = self._clock()
        self.ledger.add_ending(self._waiting, now - self._began - self._waiting)
        self._began, self._waiting = now, 0.0


class TensorFlowFeed(Feed):
    """Keras takes its batches in Python, one for each step, since it is no iterator of TensorFlow's own."""

    def __init__(self, traces: TraceWatch, clock: Callable[[], float], prepare: Callable[[Element], None]) -> None:
        super().__init__(traces, None, clock)
        self._prepare = prepare  # is given the spec of the batches, before the first

    def __next__(self) -> Element:
        import tensorflow as tf

        if self._is_first_step:
            self._prepare(self._source.element_spec)
        optional = self._wait_for(self._source.get_next_as_optional)
        start = self._clock()
        self._batch = optional.get_value() if optional.has_value() else None
        # These two ops take microseconds, unless the pipeline's threads keep this one from running.
        unpacking = self._clock() - start
        self._waiting += unpacking
        self.ledger.held_up_steps += unpacking > _HELD_UP_SECONDS
        if self._batch is None:
            self._book_ending()
            # Keras' loop over a step's batches would swallow StopIteration.
            raise tf.errors.OutOfRangeError(None, None, "End of sequence")
        return self._batch
