"""Finding the data of a training loop that has no `fit`, and then feeding that loop.

Until the first step the script reads its own batches, through `taps`. The tap whose batch led to that step is the
loop's data. When the loop next asks it for a batch, the script is suspended. From then on it runs only inside
`OwnLoop.run`, in one endless epoch, on the batches that a LoopConsumer hands it.
"""

import collections
import contextlib
import contextvars
import copy
import functools
import math
import os
import sys
import tempfile
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, wait
from pathlib import Path
from types import CodeType, ModuleType
from typing import TypeVar

from greenlet import GreenletExit, getcurrent, greenlet

from dsource import elements
from dsource.cli.scripts import hooks
from dsource.cli.scripts.rewriting import rewrite_imports
from dsource.cli.scripts.stops import OWN_LOOP, Stop
from dsource.cli.scripts.taps import (
    Fetch,
    Rank,
    Stack,
    Tap,
    TappedIterable,
    is_batch,
    rank_of,
    restartable,
    tapped,
    user_stack,
)
from dsource.explain import quote_line
from dsource.inputs import Source, as_source, open_inputs
from dsource.nest import Element
from dsource.patches import Patches
from dsource.pipeline.loader import Workspace
from dsource.pipeline.python.batches import PyDatasetBatches, RegeneratedBatches
from dsource.pipeline.python.stacks import Workers
from dsource.pipeline.tfdata.guard import HarmlessTwins
from dsource.profiling.consumers.loop import LoopConsumer, with_new_containers
from dsource.reading import supervised
from dsource.units import format_ms
from dsource.usercode import Line, user_line

T = TypeVar("T")

# A generator that adds less than this to a loader's batch only passes it on, so the loader's stages are what matters.
_PASSING_SECONDS = 0.003
# How long a script may take to come to its data again, after a step on a batch that it had read before its loop.
_RETURN_SECONDS = 30.0
_WATCHED_FETCHES = 1000
_REMEMBERED_ITERATORS = 8
_TICK = 0.1
_SEVERAL = "The loop reads several loaders. The one with the slowest first batch was timed, and the rest count as step."


class OwnLoop:
    """A script that is suspended in its training loop."""

    def __init__(self, tap: Tap, script: greenlet, notes: tuple[str, ...]) -> None:
        self.tap = tap
        self.epochs = 1  # unless the loop is inside one over a range
        self.epochs_line: Line | None = None  # of that one
        code, number = tap.fetched_at[0]
        self.line = Line(code.co_filename, number)
        if elements.is_py_dataset(tap.data):
            notes += ("Only `fit` uses a PyDataset's workers. In this loop it makes one batch at a time.",)
        self.consumer = LoopConsumer(self.line, tap.example, notes)
        self._script = script

    def source(self) -> Source:
        data: Element = self.tap.data
        if isinstance(data, functools.partial):
            data = RegeneratedBatches(data, first=data())
        elif isinstance(data, tuple):
            data = list(data)
        elif elements.is_py_dataset(data) and isinstance(data, Iterator):  # A flow of ImageDataGenerator.
            data = PyDatasetBatches(data, shuffle=False)
        elif elements.is_py_dataset(data):
            data = RegeneratedBatches(data.__iter__)  # Only `fit` uses its workers and shuffles it.
        return as_source(data)

    def run(self, work: Callable[[], T]) -> T:
        """Return `work()`, which may use the consumer. It gets a thread of its own, as the script needs this one."""
        outcome: Future[T] = Future()

        def call() -> None:
            try:
                outcome.set_result(work())
            except BaseException as error:
                outcome.set_exception(error)
            self.consumer.release()

        with Path(os.devnull).open("w") as nowhere, contextlib.redirect_stdout(nowhere):
            threading.Thread(target=contextvars.copy_context().run, args=[call], daemon=True).start()
            if not self.consumer.has_ended:
                self._script.switch()
            wait([outcome])
        _erase_progress_bar()
        return outcome.result()

    def step_seconds(self) -> float:
        """Return the time of a step that does not wait for its batch."""
        return self.run(self.consumer.time_step)

    def next_batch(self) -> Element:
        """Wait, in the script, for the batch of its next step."""
        while True:
            with contextlib.suppress(LoopConsumer.Released):
                batch = self.consumer.take_batch()
                return self.tap.deliver(batch) if self.tap.deliver else batch
            self.suspend()

    def suspend(self) -> None:
        assert self._script.parent is not None
        self._script.parent.switch()


class LoopFinder:
    """Watches one run of a script. `timeout` is the longest that the script itself may wait for a batch."""

    def __init__(self, patches: Patches, timeout: float) -> None:
        self.loop: OwnLoop | None = None
        self._patches, self._timeout = patches, timeout
        self._twins = HarmlessTwins(Workspace(Path(tempfile.mkdtemp())))
        self._distributed: list[tuple[Iterable[Element], object, object]] = []  # each with its Dataset and strategy
        self._iterators: collections.OrderedDict[int, tuple[object, object]] = collections.OrderedDict()
        self._taps: weakref.WeakSet[Tap] = weakref.WeakSet()
        self._latest: Tap | None = None  # a copy of the last to give its first batch, which may have been closed
        self._fetching: list[Tap] = []  # outermost first
        self._inner: list[Tap] = []  # those that gave a batch within the fetch that is running
        self._inner_seconds = 0.0
        self._fetches = 0
        self._workers: Workers | None = None  # to name the line at which one is stuck
        self._depth = 0
        self._outermost: tuple[object, Stack] | None = None  # what the outermost loop goes over, and where
        self._loop_started = self._last_gradient = 0.0
        self._first_step: Stop | None = None
        self._awaited: Tap | None = None
        self._give_up_at = math.inf
        self._spans: dict[CodeType, tuple[int, int]] = {}  # the lines from the fetch to the step, in each function
        self._served = 0
        self._served_when_asked: dict[object, int] = {}

    def run(self, script: Callable[[], object], stop: Callable[[Stop], None], hold: Callable[[], None]) -> object:
        """Run the script in this greenlet. `stop` suspends it, and `hold` holds back its writes."""
        self._stop, self._hold = stop, hold
        self._script, self._thread = getcurrent(), threading.get_ident()
        hooks.listeners[getcurrent()] = self
        self._patches.callback(hooks.listeners.clear)
        _forget_listeners_in_forks()
        rewrite_imports(self._patches)
        self._patches.when_imported("tensorflow", self._patch_tensorflow)
        self._patches.when_imported("torch", self._patch_torch)
        threading.Thread(target=self._watch, daemon=True).start()
        try:
            return script()
        finally:
            self._give_up_at = math.inf
            if self._first_step and not self.loop:
                stop(self._first_step)

    # What `stops` sees.

    def on_gradient(self) -> None:
        self._last_gradient = time.perf_counter()

    def on_stop(self, stop: Stop) -> None:
        """Let a step go ahead if its data is known, or may yet be. Any other stop suspends the script."""
        # A MirroredStrategy runs the script's step on a thread for each replica.
        is_replica = type(threading.current_thread()).__module__.startswith("tensorflow") and bool(hooks.listeners)
        if stop.problem != OWN_LOOP or not (is_replica or self._is_in_script()):
            if not self.loop:
                self._end_search(stop)
            return
        if self.loop:
            return
        candidates = self._candidates()
        in_loop = [tap for tap in candidates if self._depth and tap.last_fetch > self._loop_started]
        if in_loop:
            self._choose(in_loop, user_stack(self._thread))
        elif self._first_step:
            return
        elif self._latest and not self._depth:  # A warm-up step. The loop will open that data anew.
            self._awaited = self._latest
        elif candidates:  # The loop may fetch after its step, for the next one.
            self._awaited = candidates[-1]
        else:
            self._end_search(stop)
        if not self._first_step:
            self._first_step, self._give_up_at = stop, time.monotonic() + _RETURN_SECONDS
            self._hold()

    def _end_search(self, stop: Stop) -> None:
        self._timeout = self._give_up_at = math.inf
        self._stop(stop)

    def _candidates(self) -> list[Tap]:
        """Return the open passes that have given a batch, the likeliest last."""
        found = []
        for tap in self._taps:
            # A list or a generator that starts after the gradient holds weights or their gradients.
            is_update = tap.rank < Rank.LOADER and tap.first_fetch > self._last_gradient > 0
            if tap.is_data and not is_update:
                found.append(tap)
        return sorted(found, key=lambda tap: (tap.rank, tap.last_fetch))

    def _choose(self, candidates: list[Tap], step: Stack) -> None:
        together = [tap for tap in candidates if tap.fetched_at == candidates[-1].fetched_at and tap.rank > Rank.LIST]
        tap = max(together or candidates[-1:], key=lambda tap: tap.seconds)
        notes: tuple[str, ...] = ()
        if len(together) > 1:
            notes = (_SEVERAL,)
        fetch_lines = dict(tap.fetched_at)
        for code, line in step:
            if code in fetch_lines:
                self._spans[code] = min(line, fetch_lines[code]), max(line, fetch_lines[code])
        self.loop = OwnLoop(tap, self._script, notes)
        counter, stack = self._outermost or (None, ())
        # A bare iterator gets its tap only when it is read, so where that was opened says nothing.
        is_bare = any(getattr(each, "_self_tap", None) is tap for _, each in self._iterators.values())
        if isinstance(counter, range) and not is_bare and _is_within(tap.opened_at, stack):
            self.loop.epochs = max(1, len(counter))
            self.loop.epochs_line = Line(stack[0][0].co_filename, stack[0][1])

    # What the script's loops call.

    def tap(self, data: object) -> object:
        if self._depth and self._outermost is None:
            self._outermost = (data, user_stack()) if type(data) is range else (None, ())
        for distributed, dataset, strategy in self._distributed:
            if data is distributed:
                return TappedIterable(data, functools.partial(self._open_distributed, distributed, dataset, strategy))
        rank = rank_of(data)
        if rank is None:
            return data
        if rank is Rank.ITERATOR:
            return self._open(restartable(data), rank, lambda: data)
        return TappedIterable(data, lambda: self._open(data, rank, functools.partial(iter, data)))

    def tap_iterator(self, iterator: object) -> object:
        if id(iterator) not in self._iterators:
            if rank_of(iterator) is not Rank.ITERATOR:
                return iterator
            self._iterators[id(iterator)] = iterator, self.tap(iterator)
            if len(self._iterators) > _REMEMBERED_ITERATORS:
                self._iterators.popitem(last=False)
        self._iterators.move_to_end(id(iterator))
        return self._iterators[id(iterator)][1]

    def tap_zip(self, *parts: Element, strict: bool = False) -> object:
        if all(type(part) in (list, tuple) for part in parts) and rank_of(parts[0]) and not strict:
            return iter(self.tap(list(zip(*parts, strict=False))))  # type: ignore[call-overload]
        return zip(*map(self.tap, parts), strict=strict)

    def enter_loop(self) -> None:
        if not self._depth:
            self._loop_started, self._outermost = time.perf_counter(), None
        self._depth += 1

    def leave_loop(self, error: BaseException | None) -> None:
        self._depth -= 1
        if self.loop and not self._depth and not isinstance(error, GreenletExit):
            self.loop.consumer.end(error)
            self._report_loop()
            while True:
                self.loop.suspend()

    def goes_on(self, code: CodeType, first_line: int, last_line: int) -> bool:
        if code not in self._spans:
            return False
        start, end = self._spans[code]
        return first_line <= start and end <= last_line and self._has_advanced((code, first_line))

    def starts_again(self) -> bool:
        if self.loop is None or self._depth > 1:
            return False
        self.loop.consumer.mark_interlude()
        return self._has_advanced("outermost")

    def _has_advanced(self, asker: object) -> bool:
        """Return whether the loop has taken a batch since `asker` last asked. If not, going on would never end."""
        before, self._served_when_asked[asker] = self._served_when_asked.get(asker), self._served
        return before != self._served

    # Opening and reading.

    def _patch_torch(self, torch: ModuleType) -> None:
        original = torch.utils.data.DataLoader.__iter__

        @functools.wraps(original)
        def iterate(loader: object) -> Iterator[Element]:
            if self._workers is None and self._is_in_script():
                self._workers = self._patches.enter_context(contextlib.closing(Workers()))
            return self._open(loader, Rank.LOADER, functools.partial(original, loader))

        self._patches.set(torch.utils.data.DataLoader, "__iter__", iterate)

    def _patch_tensorflow(self, tf: ModuleType) -> None:
        """Give the script harmless twins. Its own iterator would lock a file cache, or delete another run's files."""
        original, share = tf.data.Dataset.__iter__, tf.distribute.Strategy.experimental_distribute_dataset

        @tf.autograph.experimental.do_not_convert
        def iterate(dataset: Element) -> Iterator[Element]:
            if not self._is_in_script() or not tf.executing_eagerly():
                return original(dataset)
            return self._open(dataset, Rank.LOADER, lambda: original(self._twins.harmless(dataset)))

        def distribute(strategy: object, dataset: Element, *args: object, **kwargs: object) -> object:
            if not self._is_in_script() or not elements.is_tf_dataset(dataset):
                return share(strategy, dataset, *args, **kwargs)
            twin = self._twins.harmless(dataset)
            distributed = share(strategy, twin, *args, **kwargs)
            if distributed is twin:
                return dataset
            self._distributed.append((distributed, dataset, strategy))
            return distributed

        self._patches.set(tf.data.Dataset, "__iter__", iterate)
        self._patches.set(tf.distribute.Strategy, "experimental_distribute_dataset", distribute)

    def _open_distributed(self, distributed: Iterable[Element], dataset: object, strategy: object) -> Iterator[Element]:
        from dsource.profiling.consumers.on_tensorflow import shared_out

        def start() -> Iterator[Element]:
            del hooks.listeners[getcurrent()]  # It opens Datasets of its own.
            try:
                return iter(distributed)
            finally:
                hooks.listeners[getcurrent()] = self

        return self._open(dataset, Rank.LOADER, start, functools.partial(shared_out, strategy=strategy))

    def _open(
        self, data: object, rank: Rank, start: Callable[[], Element], deliver: Callable[..., Element] | None = None
    ) -> Iterator[Element]:
        if not self._is_in_script():
            return start()
        stack = user_stack()
        if self.loop is None:
            started = time.perf_counter()
            iterator = start()
            self._inner_seconds += time.perf_counter() - started
            return tapped(iterator, Tap(data, rank, stack, self._fetch, deliver, is_data=bool(stack)))
        is_new_epoch = stack == self.loop.tap.opened_at and rank == self.loop.tap.rank
        if is_new_epoch and _SEVERAL in self.loop.consumer.notes:  # One of several loaders on that line.
            is_new_epoch = Tap(data, rank, stack, self._fetch).origin is self.loop.tap.origin
        if is_new_epoch or rank > Rank.LIST:
            self.loop.consumer.mark_interlude()
        if not is_new_epoch:
            return start()
        if rank is Rank.LOADER and not elements.is_tf_dataset(data):
            return tapped(iter(()), self.loop.tap)  # Its workers would compete with those that are being timed.
        return tapped(start(), self.loop.tap)

    def _fetch(self, tap: Tap, read: Fetch) -> Element:
        if not tap.is_data or tap in self._fetching[-1:] or not self._is_in_script():
            return read()
        if self.loop is None and self._depth and self._awaited and self._is_awaited(tap):
            tap.example, tap.fetched_at = self._awaited.example, user_stack()
            self._choose([tap], tap.fetched_at)
        if self.loop is None:
            return self._read_own_batch(tap, read)
        if tap is not self.loop.tap:
            return read()
        if self._served:
            self.loop.consumer.finish_step()
        self._report_loop()
        self._served += 1
        self._fetching = []
        return self.loop.next_batch()

    def _is_awaited(self, tap: Tap) -> bool:
        if self._awaited is None or self._awaited in self._taps:
            return tap is self._awaited
        return tap.origin is self._awaited.origin

    def _report_loop(self) -> None:
        if not self._served:
            assert self.loop
            _erase_progress_bar()
            self._stop(Stop([self.loop.line]))

    def _read_own_batch(self, tap: Tap, read: Fetch) -> Element:
        outer_inner, outer_seconds, started = self._inner, self._inner_seconds, time.perf_counter()
        self._inner, self._inner_seconds = [], 0.0
        self._fetches += 1
        self._fetching.append(tap)
        try:
            if elements.is_tf_dataset(tap.data) and self._fetches < _WATCHED_FETCHES:
                batch = supervised(read, timeout=math.inf)  # On this thread, nothing could interrupt it.
            else:
                batch = read()
        except BaseException:
            self._taps.discard(tap)
            raise
        finally:
            del self._fetching[-1:]
            tap.seconds = time.perf_counter() - started
            inner, own_seconds = self._inner, tap.seconds - self._inner_seconds
            self._inner, self._inner_seconds = outer_inner, outer_seconds + tap.seconds
        if self.loop or (len(inner) == 1 and own_seconds < _PASSING_SECONDS):
            tap.is_data = False
            self._inner += inner
        else:
            self._record(tap, batch, inner)
        return batch

    def _record(self, tap: Tap, batch: Element, inner: list[Tap]) -> None:
        if not tap.first_fetch:
            tap.is_data = elements.is_tf_dataset(tap.data) or is_batch(batch)
            tap.first_fetch = time.perf_counter()
        if not tap.is_data:
            return
        for part in inner:
            part.is_data = False
        if tap.last_fetch <= self._loop_started:
            tap.fetched_at = user_stack()
        is_first = not tap.last_fetch
        tap.example, tap.last_fetch = with_new_containers(batch), time.perf_counter()
        if is_first:
            self._taps.add(tap)
            self._latest = copy.copy(tap)
        if self._fetching:
            self._inner.append(tap)

    def _is_in_script(self) -> bool:
        return hooks.listeners.get(getcurrent()) is self

    def _watch(self) -> None:
        """Stop a script that waits too long for a batch of its own, or does not come to its data again."""
        seen = silent_ticks = 0
        # It outlives the search. A loader knows earlier threads by their ids, which a reader could otherwise inherit.
        while self._patches.is_open:
            time.sleep(_TICK)
            fetching = self._fetching[-1:]
            silent_ticks += 1
            if self.loop or not fetching or self._fetches != seen:
                seen, silent_ticks = self._fetches, 0
            if silent_ticks * _TICK >= self._timeout:
                self._end_search(self._stall(fetching[0]))
            if self._first_step and time.monotonic() > self._give_up_at and not self.loop:
                self._end_search(self._first_step)

    def _stall(self, tap: Tap) -> Stop:
        where = ""
        line = user_line(sys._current_frames().get(self._thread))
        if elements.is_tf_dataset(tap.data):
            with open_inputs(tap.data) as inputs:
                where = " " + inputs.loader.diagnose_stall()
        elif self._workers:
            for stuck in [stack.user_line for stack in self._workers.stacks(1.0) if stack.user_line][:1]:
                where = f" A worker is at\n{quote_line(*stuck)}"
        if line:
            where += f"\nYour code is waiting at\n{quote_line(*line)}"
        problem = f"got no batch for {format_ms(self._timeout * 1000)}.{where}"
        return Stop([], problem=problem, fix="If the pipeline is only slow, raise --timeout.")


def _erase_progress_bar() -> None:
    """Clear the terminal's line, on which a suspended script may have left its bar."""
    if sys.stderr.isatty():
        print("\r\x1b[K", end="", file=sys.stderr, flush=True)


def _is_within(inner: Stack, loop: Stack) -> bool:
    """Return whether `inner` runs in the function of the loop that starts at `loop`, on a later line."""
    return bool(loop) and any(code is loop[0][0] and line > loop[0][1] for code, line in inner)


@functools.cache
def _forget_listeners_in_forks() -> None:
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=hooks.listeners.clear)
