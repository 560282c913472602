"""`ProfiledLoader`: the profile of a loop of one's own, taken while it trains."""

import contextlib
import inspect
import math
import random
import statistics
import sys
import time
from collections.abc import Callable, Iterable, Iterator

import numpy as np

from dsource import elements
from dsource.errors import DsourceError
from dsource.explain import summary
from dsource.inputs import open_inputs
from dsource.nest import Data, Element
from dsource.pipeline.python.batches import Batches, RegeneratedBatches
from dsource.pipeline.tfdata.hooks import watch_call_sites
from dsource.profiling.measure.analysis import Samples, estimate
from dsource.profiling.measure.feed import Survey
from dsource.profiling.measure.profiler import DEFAULT_DURATION, Settings, name_of, report_on
from dsource.profiling.measure.timing import ROUNDS
from dsource.profiling.measure.waste import LEAST_PAUSE, Training
from dsource.profiling.probes import probe_for
from dsource.profiling.rehearsal.loop_device import LoopDevice
from dsource.profiling.rehearsal.read_ahead import HeldBatches, LoopRounds
from dsource.profiling.results import Profile
from dsource.reading import DEFAULT_TIMEOUT
from dsource.units import to_seconds
from dsource.usercode import Line, user_line

_FEWEST_ROUNDS = 2
# On fewer batches than this, the loader's slow line can go unseen.
_FEWEST_WATCHED = 8
# Undecided runs go on for this much longer.
_EXTENSION = 1.6
_CACHE_SECONDS = 1.0


class ProfiledLoader:
    """Wrap the loader of a training loop, and iterate this in its place to get the report of `profile`.

    The loop gets exactly its own batches, in their own order. For about `duration`, some of them are read ahead, so
    that steps can be timed without a wait. After that they only pass through.

    Args:
        loader: Any iterable of batches, or a function that makes one. Only a function lets the stages of a Dataset be
            traced to their lines. A generator function is called once for each epoch.
        duration: About how long to measure, in seconds or as text such as "20s".
    """

    def __init__(
        self, loader: Iterable[Element] | Callable[[], Iterable[Element]], *, duration: float | str = DEFAULT_DURATION
    ) -> None:
        self._name = name_of(loader)
        self._loader: Data = loader
        if callable(loader) and not isinstance(loader, Iterable) and not inspect.isclass(loader):
            with watch_call_sites():
                self._loader = loader()
            if isinstance(self._loader, Iterator):
                self._loader = RegeneratedBatches(loader, first=self._loader).unconverted()
        if not isinstance(self._loader, Iterable) or isinstance(self._loader, str | bytes | dict):
            raise DsourceError(
                f"ProfiledLoader got a {type(self._loader).__name__}. Give what your loop iterates, such as a "
                "DataLoader, a Dataset or a generator."
            )
        self._duration = to_seconds(duration)
        self._rounds = LoopRounds(self._duration / ROUNDS)
        self._line = user_line(sys._getframe()) or Line("", 0)
        self._epoch_starts: list[float] = []
        self._length: int | None = None
        self._batches: HeldBatches | None = None  # of the latest pass
        self._device: LoopDevice | None = None  # found after the first steps
        self._only_pass: Iterator[Element] | None = None
        self._outcome: Profile | DsourceError | None = None
        self._early_outcome: Profile | DsourceError | None = None  # serves if no further pass comes

    @property
    def is_ready(self) -> bool:
        """Whether the measuring is over."""
        return self._outcome is not None

    @property
    def result(self) -> Profile:
        """The report. Asking for it before `is_ready` ends the measuring, and fails if too few steps were timed."""
        self._outcome = self._outcome or self._early_outcome
        if self._outcome is None and len(self._rounds.lanes["real"]) >= _FEWEST_ROUNDS:
            self._finish()
        if self._outcome is None:
            raise DsourceError(
                "Too few steps have been timed. Train on this ProfiledLoader until its `is_ready` is true. An epoch "
                "must have at least three batches."
            )
        if isinstance(self._outcome, DsourceError):
            raise self._outcome
        return self._outcome

    def __iter__(self) -> Iterator[Element]:
        if isinstance(self._loader, Iterator):  # The batches that it holds must outlive a loop that is left early.
            self._only_pass = self._only_pass or self._timed_pass()
            return self._only_pass
        if self.is_ready:
            return iter(self._loader)
        return self._timed_pass()

    def __len__(self) -> int:
        return len(self._loader)

    def __bool__(self) -> bool:
        return True

    def __getattr__(self, name: str) -> Element:
        """Return an attribute of the loader, such as its `dataset` or `sampler`."""
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._loader, name)

    def _timed_pass(self) -> Iterator[Element]:
        self._line = user_line(sys._getframe()) or self._line
        start = time.perf_counter()
        self._batches = batches = HeldBatches(iter(self._loader))
        if batches.read():
            self._epoch_starts.append(time.perf_counter() - start)
        yield from self._rounds.warm_up(batches)
        self._device = self._device or LoopDevice()
        while not batches.has_ended and not self.is_ready:
            # Here, and not after a round, so that the pass still has batches on which to watch the loader work.
            if self._has_enough():
                yield from self._device.reading_utilization(batches)
                if batches.has_ended:
                    break
                served = batches.count
                self._finish()
                was_cut_short = batches.has_ended and batches.count - served < min(served, _FEWEST_WATCHED)
                if was_cut_short and not isinstance(self._loader, Iterator):
                    self._early_outcome, self._outcome = self._outcome, None  # The next pass has more to watch.
                break
            length = self._length or _stated_length(self._loader) or math.inf
            yield from self._rounds.run(batches, length - batches.count)
            if batches.has_ended and not batches.error:
                self._length = batches.count
        yield from batches.remaining()

    def _samples(self) -> Samples:
        starts = self._epoch_starts[1:] or self._epoch_starts
        return Samples(dict(self._rounds.lanes), starts, self._length or _stated_length(self._loader))

    def _has_enough(self) -> bool:
        lanes = self._rounds.lanes
        if len(lanes["real"]) <= _FEWEST_ROUNDS:
            return False
        seconds = sum(block.seconds for blocks in lanes.values() for block in blocks)
        if estimate(self._samples()).verdict == "inconclusive":
            return seconds >= _EXTENSION * self._duration
        return seconds >= self._duration * 0.7

    def _can_be_copied(self) -> bool:
        """Return whether a second reader leaves the loop's own batches as they are."""
        loader = self._loader
        if elements.is_a(loader, "torch", "DataLoader"):
            return bool(loader.num_workers) and not elements.is_a(loader.dataset, "torch", "IterableDataset")
        return elements.is_tf_dataset(loader) or (
            elements.is_a(loader, "grain", "MapDataset", "IterDataset", "DataLoader")
        )

    def _finish(self) -> None:
        try:
            self._outcome = self._report()
        except Exception as error:  # The training matters more.
            self._outcome = DsourceError(f"The loader's stages could not be timed. {summary(error)}")

    def _report(self) -> Profile:
        assert self._batches and self._device
        self._device.name_after(self._line)
        data, samples, example = self._loader, self._samples(), self._rounds.example
        if elements.is_py_dataset(data):
            data = RegeneratedBatches(data.__iter__)  # Only `fit` uses its workers.
        with contextlib.ExitStack() as stack:
            # Giving up on the loop's own iterator would leave another thread inside it.
            timeout = DEFAULT_TIMEOUT if self._can_be_copied() else None
            inputs = stack.enter_context(open_inputs(data, timeout=timeout))
            probe = probe_for(inputs)
            if self._can_be_copied():
                stack.enter_context(_random_states_kept())
                probe.run(lambda: probe.prepare(_CACHE_SECONDS, needs_batches=False))
            else:
                inputs.read_in_place(_ReadAhead(self._batches, self._rounds.most_held))
            first = Survey(self._epoch_starts[0], samples.lanes["input"][0], [example], None)
            timings = self._device.timings(samples, example)
            pause = statistics.median_low(samples.epoch_starts) - samples.input_time()
            if len(self._epoch_starts) > 1 and pause > LEAST_PAUSE:
                timings.pause = pause
            settings = Settings(name=self._name, duration=self._duration, training=Training(line=self._line))
            return report_on(inputs, probe, first, timings, self._device, settings)


class _ReadAhead(Batches):
    """The loop's own next batches, which are kept for it."""

    def __init__(self, batches: HeldBatches, most: int) -> None:
        super().__init__(batches)
        self._most = most

    def __iter__(self) -> Iterator[Element]:
        while len(self.original.held) < self._most and self.original.read():
            yield self.original.held[-1]


def _stated_length(loader: Data) -> int | None:
    try:
        return len(loader)
    except (TypeError, NotImplementedError):
        return None


@contextlib.contextmanager
def _random_states_kept() -> Iterator[None]:
    states = random.getstate(), np.random.get_state()
    try:
        yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
