"""Timing the input alone, real steps and dummy steps in turn, so that a machine's drift falls on all alike.

Buffers fill while dummy steps run, and would flatter whatever came next. So each round first empties them, then
times the input, then the real steps, and starts the dummy steps only when the pipeline has come to rest.
"""

import collections
import itertools
import math
import statistics
import time
from collections.abc import Callable, Iterable

from dsource.dummy import dummy_like
from dsource.nest import Batch, Element
from dsource.profiling.consumers.base import Consumer, misfit
from dsource.profiling.measure.analysis import SLOW_STEP, Block
from dsource.profiling.measure.compiling import TRACED_APART, Shapes, shapes_of
from dsource.profiling.measure.feed import Feed, how_many_to_keep
from dsource.profiling.probes.cpu import CpuMeter
from dsource.reading import working

# The parts of a round.
_DRAIN, _INPUT, _REAL, _LEAD_IN, _DUMMY = 0.12, 0.18, 0.39, 0.05, 0.26
_REMEMBERED_SHAPES = 10_000
# Past this, the step is compiled for no more of the first batches' shapes.
_WARM_UP_LIMIT = 1.5
_SAME_STEP = 0.85
_REST_POLL = 0.02
_REST_LIMIT = 0.3


class Rounds:
    """Dummy steps use batches like `first`, and read `instant`, so that asking for a batch is not taken for a stall."""

    def __init__(
        self,
        feed: Feed,
        consumer: Consumer,
        first: list[Element],
        instant: Iterable[Element],
        *,
        meter: Callable[[], CpuMeter] = CpuMeter,
        sleep: Callable[[float], None] = time.sleep,
    ) -> None:
        self.lanes: dict[str, list[Block]] = collections.defaultdict(list)
        self.unseen_pause: tuple[float, int] | None = None
        self.first_step_extras: list[float] = []  # how much longer the first step on each shape took
        self.usual_step = math.inf
        self.copies_batches = False  # whether a real step has had to copy its batch to the device
        self._feed, self._consumer, self._meter, self._sleep = feed, consumer, meter, sleep
        self._instant = Feed(instant, feed.clock)
        self._instant.fetch = feed.fetch
        self._compiled: set[Shapes] = set()
        self._spare_dummy: Block | None = None  # a slow step of the warm-up, which serves as the first round's
        self._slack = 0.0  # how long the pipeline was not read flat out
        # Where shapes vary, the dummies follow the latest real steps.
        self._latest: list[Element] = []
        self._most_latest = 0
        if len(set(map(shapes_of, first))) > 1:
            feed.shapes = []
            self._most_latest = how_many_to_keep(first[0])
        self._make_dummies(first[: self._most_latest or 1])

    def warm_up(self, seconds: float) -> None:
        """Compile the step for the shapes seen so far, and let it reach its speed."""
        with working():
            start = self._feed.clock()
            for count, batch in enumerate(self.device_dummies, 1):
                block = self.compile_for(batch)
                is_late = self._feed.clock() - start > _WARM_UP_LIMIT
                if self.is_slow or (is_late and count >= TRACED_APART):
                    del self.device_dummies[count:], self.host_dummies[count:]
                    break
            if not self.is_slow:
                self._step(self.host_dummies[0])
                self._dummy_block(self.device_dummies, seconds)
            elif not self._most_latest:
                self._spare_dummy = block
            self._slack = self._feed.clock() - start

    @property
    def is_slow(self) -> bool:
        return SLOW_STEP < self.usual_step < math.inf

    def compile_for(self, batch: Batch) -> Block | None:
        """Step twice on a batch of a new shape, to learn what that costs. Return the second step."""
        if shapes_of(batch) in self._compiled:
            return None
        self._compiled.add(shapes_of(batch))
        first, second = self._dummy_block([batch], 0), self._dummy_block([batch], 0)
        self.first_step_extras.append(first.seconds - second.seconds)
        return second

    def run(self, seconds: float, *, max_steps: float = math.inf, patience: float = math.inf) -> None:
        """Run a round of about `seconds`. Real steps go on for up to `patience` to reach a pause in the pipeline."""
        feed, blocks, alone = self._feed, {}, Block()
        # Racing to the end of a short epoch is no use if the next one takes longer to start than a round.
        if not (feed.batches_per_epoch and statistics.median(feed.epoch_starts) > seconds):
            time_block(feed, max(_DRAIN * seconds, min(self._slack / 4, seconds)), max_steps=max_steps)
            alone = time_block(feed, _INPUT * seconds, max_steps=max_steps, meter=self._meter)
            self.lanes["input"].append(alone)
        start = feed.clock()
        blocks["real"] = self._real_block(_REAL * seconds, alone, max_steps, patience)
        with working():
            self._let_pipeline_rest()
            if self._latest:
                self._make_dummies(self._latest)
            # A second step can still be compiling. Then it is no sample of the step, as a quicker real one shows.
            if self._spare_dummy and min(blocks["real"].steps, default=0.0) < _SAME_STEP * self.usual_step:
                self._spare_dummy = None
            if not self.is_slow:  # After a wait for data, cores and caches take some steps to reach their speed.
                self._dummy_block(self.device_dummies[:1], _LEAD_IN * seconds)
            blocks["dummy"] = self._spare_dummy or self._dummy_block(self.device_dummies, _DUMMY * seconds)
            self._spare_dummy = None
            if self.copies_batches:
                blocks["host"] = self._dummy_block(self.host_dummies, _DUMMY * seconds, self._consumer.uncopied)
        self._slack = feed.clock() - start
        for name, block in blocks.items():
            self.lanes[name].append(block)

    def real_steps(self, seconds: float, **limits: float) -> Block:
        """Take steps on the pipeline's batches, within the limits that `time_block` takes."""

        def step(batch: Batch) -> float:
            if len(self._latest) < self._most_latest:
                self._latest.append(batch)
            with working():
                return self._step(batch)

        batch = self._feed.next()  # The buffers are empty, which is not how a steady step finds them.
        if self._consumer.has_own_memory and not self.lanes.get("real"):
            self.copies_batches = not self._consumer.is_placed(batch)
        if self.is_slow:  # They fill as well without a step, and in less time if the pipeline is quick.
            recent = self.lanes.get("input", [])[-1:]
            with working():
                self._sleep(min([self.usual_step, *(2 * block.seconds / block.count for block in recent)]))
        else:
            step(batch)
        self._consumer.synchronize()
        return time_block(self._feed, seconds, step, self._consumer.synchronize, self._meter, **limits)

    def _real_block(self, seconds: float, alone: Block, max_steps: float, patience: float) -> Block:
        pause = max(alone.steps, default=0.0)
        if pause < seconds / 8 or pause < 10 * statistics.median(alone.steps):
            return self.real_steps(seconds, max_steps=max_steps)
        # The pipeline works in bursts, so a block must cover a whole cycle, or it could fall between two pauses.
        block = self.real_steps(seconds, min_steps=alone.count, max_steps=max_steps, at_most=patience)
        if block.count < min(alone.count, max_steps) and max(block.waits, default=0.0) < pause / 4:
            self.unseen_pause = pause, alone.count
        return block

    def _make_dummies(self, batches: list[Element]) -> None:
        if self._consumer.backend:  # A wait looks at nothing.
            batches = [self._consumer.on_host(dummy_like(batch)) for batch in batches]
        self.host_dummies, self._latest = batches, []
        self.device_dummies = list(map(self._consumer.place, batches))

    def _dummy_block(
        self, batches: list[Element], seconds: float, prepare: Callable[[Element], Element] = lambda batch: batch
    ) -> Block:
        cycle, synchronize = map(prepare, itertools.cycle(batches)), self._consumer.synchronize
        if not self._instant.position:
            self._instant.next()
        synchronize()
        block = time_block(
            self._instant, seconds, lambda _: self._step(next(cycle)), synchronize, self._meter, min_steps=len(batches)
        )
        self.usual_step = statistics.median(block.steps)
        return block

    def _step(self, batch: Batch) -> float:
        """Take a step, and return how much of its time went to compiling it for new shapes."""
        shapes, start = shapes_of(batch), self._feed.clock()
        try:
            self._consumer.step(batch)
        except Exception as error:
            raise misfit(error) from error
        if shapes in self._compiled:
            return 0.0
        if len(self._compiled) < _REMEMBERED_SHAPES:
            self._compiled.add(shapes)
        if self._feed.shapes is None and len(self._compiled) > 2:  # The second is usually an epoch's short last batch.
            self._feed.shapes = []
        extra = self._feed.clock() - start - self.usual_step
        self.first_step_extras.append(extra)
        if extra <= 3 * self.usual_step + 0.02:
            return 0.0
        return extra

    def _let_pipeline_rest(self) -> None:
        feed, meter = self._feed, self._meter()
        deadline = feed.clock() + max(_REST_LIMIT, feed.epoch_starts[-1])
        while feed.clock() < deadline:
            before = meter.seconds()
            self._sleep(_REST_POLL)
            if meter.seconds() - before < _REST_POLL / 4:
                return
        feed.close()


def time_block(
    feed: Feed,
    seconds: float,
    step: Callable[[Element], float] = lambda batch: 0.0,
    synchronize: Callable[[], None] = lambda: None,
    meter: Callable[[], CpuMeter] | None = None,
    *,
    min_steps: float = 1,
    max_steps: float = math.inf,
    at_most: float = math.inf,
) -> Block:
    """Take steps for `seconds`. `step` returns the part of its time that is not to be counted."""
    block, clock = Block(), feed.clock
    cpu = meter() if meter else None
    start = before = clock()
    is_done = False
    while not is_done:
        batch = feed.next()
        fetched = clock()
        uncounted = step(batch)
        block.count += 1
        is_steady = feed.position > 1
        has_enough = block.count >= min_steps and (is_steady or bool(block.steps) or feed.batches_per_epoch == 1)
        elapsed = clock() - start
        is_over = elapsed >= seconds or block.count >= max_steps
        is_done = (has_enough and is_over) or (is_steady and elapsed >= at_most)
        if is_done:
            queued = clock()
            synchronize()
            # In training, a step that is still queued would run during the wait for the next batch.
            uncounted += min(clock() - queued, fetched - before)
        now = clock()
        if is_steady:
            block.steps.append(now - before - uncounted)
            block.waits.append(fetched - before)
        before = now
    block.seconds = before - start
    if cpu:
        block.cpu_seconds = cpu.seconds()
    return block
