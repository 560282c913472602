"""Trying changes on a loop's own step, by choosing the batches that its tap serves. Times are seconds.

Each trial is a generator of batches. The time until it is resumed is that of the loop's round on that batch.
"""

import contextlib
import functools
import statistics
import sys
import time
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass, field

from dsource import elements
from dsource.nest import Element
from dsource.profiling.consumers.devices import UTILIZATION_SECONDS
from dsource.profiling.measure.analysis import mean_step
from dsource.profiling.measure.compiling import TRACED_APART, Compiling, has_many_shapes, seconds_per_compile
from dsource.profiling.measure.padding import Padded, find_padding
from dsource.profiling.measure.slow_modes import Switch
from dsource.profiling.measure.waste import sure_saving
from dsource.profiling.rehearsal.batches import map_arrays, quick_shapes, with_new_containers, without_index
from dsource.profiling.rehearsal.eager_steps import computing_time, timing_tensorflow_ops
from dsource.profiling.rehearsal.iterables import Rank
from dsource.profiling.rehearsal.loop_device import LoopDevice
from dsource.profiling.rehearsal.queued_work import QueuedWork
from dsource.profiling.rehearsal.read_ahead import LoopRounds
from dsource.profiling.rehearsal.record import StepFacts
from dsource.profiling.rehearsal.taps import Tap

Trial = Callable[[Tap], Iterator[Element]]
_PAIRS = 7
_RESTED_ROUNDS = 3
# With slower steps than this, a loader's work in the background cannot matter, and the trial would take long.
_SLOW_ROUND = 0.5
_SHAPE_SAMPLE = 1000


@dataclass
class Findings:
    """What each trial has found that a round could do without."""

    contention: float = 0.0  # with the loader at rest
    switches: dict[Switch, float] = field(default_factory=dict)  # with that switch off
    padding: float = 0.0  # with the batch cut to its longest example
    padded: Padded | None = None
    compiling: Compiling | None = None
    computing: float | None = None  # what is left of an eager round without Python and the calling of each operation
    compiled_round: float | None = None  # the time of a round whose shapes are not new
    device: LoopDevice | None = None


class Trials:
    """The trials for one loop. Its passes may end in the middle of one, which then goes on in the next."""

    def __init__(self, tap: Tap, facts: StepFacts, seconds: float, usual_round: float) -> None:
        device = LoopDevice()
        self.found = Findings(device=device)
        self.may_break_step = False  # the batch in hand is one that the step has never been meant to take
        self._seconds, self._queued = seconds, QueuedWork()
        self._rounds = LoopRounds(seconds / 12)
        self._deadline = time.perf_counter() + 0.8 * seconds + 20 * usual_round
        switches = [switch for switch in facts.switches if switch.turn]
        self._waiting: list[Trial] = [functools.partial(self._without, switch) for switch in switches]
        if device.has_own_memory:
            self._waiting.insert(0, lambda tap: device.reading_utilization(tap.held))
            self._deadline += 2 * UTILIZATION_SECONDS
        if facts.eager and facts.eager.eager_library == "TensorFlow" and not switches:
            self._waiting.append(self._op_by_op)
        if tap.is_data:
            if has_many_shapes(tap.shapes) or len(set(tap.shapes)) == len(tap.shapes) > 2:
                self._waiting.append(self._on_new_shapes)
            if _works_in_background(tap) and usual_round < _SLOW_ROUND:
                self._waiting.append(self._with_loader_at_rest)
            self._waiting.append(self._without_padding)

    @property
    def is_done(self) -> bool:
        return not self._waiting or time.perf_counter() > self._deadline

    def give_up(self) -> None:
        self._waiting.clear()
        self.may_break_step = False

    def serve(self, tap: Tap) -> Iterator[Element]:
        while not self.is_done and not tap.held.has_ended:
            trial = self._waiting[0]
            yield from trial(tap)
            if not tap.held.has_ended and trial in self._waiting:
                self._waiting.remove(trial)

    def _with_loader_at_rest(self, tap: Tap) -> Iterator[Element]:
        """Find what the loader's threads and workers cost the step, by taking cores or Python's lock."""
        rounds, lanes = self._rounds, self._rounds.lanes
        tap.held.read()
        yield from rounds.warm_up(tap.held)
        while len(lanes["real"]) < _RESTED_ROUNDS and not tap.held.has_ended and not self.is_done:
            yield from rounds.run(tap.held, (tap.length or sys.maxsize) - tap.count)
            pairs = [
                ((mean_step([real]) or 0.0) - (mean_step([real], only_waits=True) or 0.0), mean_step([rested]) or 0.0)
                for real, rested in zip(lanes["real"], lanes["dummy"], strict=True)
            ]
            self.found.contention = _seconds_saved(pairs) if len(pairs) > 1 else 0.0

    def _op_by_op(self, tap: Tap) -> Iterator[Element]:
        """Find how much of an eager round of TensorFlow's is computing, which is all that would be left compiled."""
        rounds: list[float] = []
        while len(rounds) < _RESTED_ROUNDS and (tap.held.held or tap.held.read()):
            with timing_tensorflow_ops() as times:
                yield tap.held.held.popleft()
            rounds.append(computing_time(times or [0.0]))
            self.found.computing = min(rounds)

    def _without(self, switch: Switch, tap: Tap) -> Iterator[Element]:
        def next_round() -> Generator[Element, None, float]:
            if not (tap.held.held or tap.held.read()):
                return 0.0
            return (yield from self._timed(tap.held.held.popleft()))

        def switched_round() -> Generator[Element, None, float]:
            with switch.off():
                return (yield from next_round())

        self.found.switches[switch] = yield from self._compare(next_round, switched_round)

    def _without_padding(self, tap: Tap) -> Iterator[Element]:
        padded = None
        with contextlib.suppress(Exception):  # The items may hold anything.
            batches = [elements.to_numpy(without_index(item)) for item in tap.kept]
            padded = find_padding(batches)
        if padded is None:
            return
        whole = tap.kept[next(index for index, batch in enumerate(batches) if batch is padded.batch)]
        trimmed = map_arrays(padded.trim, whole)
        self.may_break_step = True
        rounds = (functools.partial(self._timed, item) for item in (whole, trimmed))
        self.found.padding, self.found.padded = (yield from self._compare(*rounds)), padded
        self.may_break_step = False

    def _on_new_shapes(self, tap: Tap) -> Iterator[Element]:
        """Take two rounds on each of a few new shapes. Only the first has to compile."""
        seen, extras, seconds = set(tap.shapes), list[float](), list[float]()
        deadline = time.perf_counter() + self._seconds / 4
        while len(tap.shapes) < _SHAPE_SAMPLE and (len(extras) < 2 or time.perf_counter() < deadline):
            if not (tap.held.held or tap.held.read()) or self.is_done:
                break
            item = tap.held.held.popleft()
            shapes = quick_shapes(without_index(item))
            if shapes not in seen and len(extras) < TRACED_APART:
                seen.add(shapes)
                first = yield from self._timed(item)
                seconds.append((yield from self._timed(item)))
                extras.append(first - seconds[-1])
                deadline = time.perf_counter() + self._seconds / 8
        cost = extras and seconds_per_compile(extras, statistics.median(seconds), is_jit=True)
        if cost and has_many_shapes(tap.shapes):
            self.found.compiling = Compiling(cost, tuple(tap.shapes))
            self.found.compiled_round = statistics.median(seconds)

    def _compare(
        self,
        usual: Callable[[], Generator[Element, None, float]],
        changed: Callable[[], Generator[Element, None, float]],
    ) -> Generator[Element, None, float]:
        """Return what the change saves in a round."""
        yield from changed()  # It may have to compile.
        pairs: list[tuple[float, float]] = []
        deadline = time.perf_counter() + self._seconds / 5
        while len(pairs) < 2 or (len(pairs) < _PAIRS and time.perf_counter() < deadline):
            pairs.append(((yield from usual()), (yield from changed())))
        return _seconds_saved([pair for pair in pairs if all(pair)])

    def _timed(self, item: Element) -> Generator[Element, None, float]:
        self._queued.wait()
        start = time.perf_counter()
        yield with_new_containers(item)
        self._queued.wait()
        return time.perf_counter() - start


def _seconds_saved(pairs: list[tuple[float, float]]) -> float:
    if not pairs:
        return 0.0
    return sure_saving(pairs) * statistics.median(before for before, _ in pairs)


def _works_in_background(tap: Tap) -> bool:
    assert tap.origin
    loaders = tap.opened or [tap.origin.data]
    if tap.origin.rank is Rank.LOADER or tap.opened:
        return any(getattr(loader, "num_workers", 1) for loader in loaders)
    return tap.origin.rank is Rank.ITERABLE
