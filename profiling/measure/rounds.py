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
from typing import Any

from dsource.profiling.consumers.base import Consumer, misfit
from dsource.profiling.measure.dummies import Dummies
from dsource.profiling.measure.feed import Feed
from dsource.profiling.measure.samples import Block
from dsource.profiling.measure.survey import shapes_of
from dsource.profiling.probes.cpu import CpuMeter

_SHARES = {"drain": 0.12, "input": 0.2, "real": 0.42, "dummy": 0.26}
_REMEMBERED_SHAPES = 10_000
_REST_POLL = 0.02
_REST_LIMIT = 0.3


class Rounds:
    """`perfect` is a pipeline that costs nothing, read by dummy steps so that asking for a batch is not a stall."""

    def __init__(
        self,
        feed: Feed,
        consumer: Consumer,
        dummies: Dummies,
        perfect: Iterable[Any],
        *,
        meter: Callable[[], CpuMeter] = CpuMeter,
        sleep: Callable[[float], None] = time.sleep,
    ) -> None:
        self.lanes: dict[str, list[Block]] = collections.defaultdict(list)
        self.unseen_pause: tuple[float, int] | None = None
        self.compilations = 0
        self._feed, self._consumer, self._dummies = feed, consumer, dummies
        self._perfect = Feed(perfect, feed.pulse, feed.clock)
        self._perfect.fetch = feed.fetch
        self._meter, self._sleep = meter, sleep
        self._compiled: set[tuple[Any, ...]] = set()
        self._usual_step = math.inf
        self._slack = 0.0  # how long the pipeline was not read flat out

    def warm_up(self, seconds: float) -> None:
        """Compile the step for the shapes seen so far, and let it reach its speed."""
        with self._feed.pulse.working():
            start = self._feed.clock()
            for batch in (self._dummies.on_host[0], *self._dummies.on_device):
                self._step(batch)
            self._dummy_block(self._dummies.on_device, seconds)
            self._slack = self._feed.clock() - start

    def run(self, seconds: float, *, max_steps: float = math.inf, patience: float = math.inf) -> None:
        """One round of about `seconds`. Real steps go on for up to `patience` to reach a pause in the pipeline."""
        feed, budget = self._feed, {name: share * seconds for name, share in _SHARES.items()}
        blocks = {}
        # Racing to the end of a short epoch is no use if the next one takes longer to start than a round.
        if not (feed.batches_per_epoch and statistics.median(feed.epoch_starts) > seconds):
            time_block(feed, max(budget["drain"], min(self._slack / 4, seconds)), max_steps=max_steps)
            blocks["input"] = time_block(feed, budget["input"], max_steps=max_steps, meter=self._meter)
        start = feed.clock()
        blocks["real"] = self._real_block(budget["real"], blocks.get("input"), max_steps, patience)
        self._let_pipeline_rest()
        with feed.pulse.working():
            self._dummies.refresh()
            blocks["dummy"] = self._dummy_block(self._dummies.on_device, budget["dummy"])
            if self._consumer.has_own_memory:
                blocks["host"] = self._dummy_block(self._dummies.on_host, budget["dummy"], self._consumer.uncopied)
        self._slack = feed.clock() - start
        for name, block in blocks.items():
            self.lanes[name].append(block)

    def real_steps(self, seconds: float, *, min_steps: int = 1, max_steps: float = math.inf, **limits: Any) -> Block:
        feed, consumer = self._feed, self._consumer

        def step(batch: Any) -> float:
            self._dummies.observe(batch)
            with feed.pulse.working():
                return self._step(batch)

        step(feed.next())  # The buffers are empty, which is not how a steady step finds them.
        consumer.synchronize()
        return time_block(
            feed,
            seconds,
            step,
            consumer.synchronize,
            min_steps=min_steps,
            max_steps=max_steps,
            meter=self._meter,
            **limits,
        )

    def _real_block(self, seconds: float, alone: Block | None, max_steps: float, patience: float) -> Block:
        """If the pipeline works in bursts, a block must cover a whole cycle, or it could fall between two pauses."""
        pause = max(alone.steps) if alone and alone.steps else 0.0
        if not alone or pause < max(seconds / 8, 10 * statistics.median(alone.steps or [0.0])):
            return self.real_steps(seconds, max_steps=max_steps)
        block = self.real_steps(seconds, min_steps=alone.count, max_steps=max_steps, at_most=patience)
        if block.count < min(alone.count, max_steps) and max(block.waits, default=0.0) < pause / 4:
            self.unseen_pause = pause, alone.count
        return block

    def _dummy_block(self, batches: list[Any], seconds: float, prepare: Callable[[Any], Any] = lambda x: x) -> Block:
        cycle = map(prepare, itertools.cycle(batches))
        if not self._perfect.position:
            self._perfect.next()
        synchronize = self._consumer.synchronize
        synchronize()
        block = time_block(
            self._perfect, seconds, lambda _: self._step(next(cycle)), synchronize, min_steps=len(batches)
        )
        self._usual_step = statistics.median(block.steps)
        return block

    def _step(self, batch: Any) -> float:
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
        extra = self._feed.clock() - start - self._usual_step
        is_compilation = extra > 3 * self._usual_step + 0.02
        self.compilations += is_compilation
        return extra if is_compilation else 0.0

    def _let_pipeline_rest(self) -> None:
        feed, meter = self._feed, self._meter()
        deadline = feed.clock() + max(_REST_LIMIT, feed.epoch_starts[-1])
        with feed.pulse.working():
            while feed.clock() < deadline:
                before = meter.seconds()
                self._sleep(_REST_POLL)
                if meter.seconds() - before < _REST_POLL / 4:
                    return
        feed.close()


def time_block(
    feed: Feed,
    seconds: float,
    step: Callable[[Any], float] = lambda batch: 0.0,
    synchronize: Callable[[], None] = lambda: None,
    *,
    min_steps: int = 1,
    max_steps: float = math.inf,
    at_most: float = math.inf,
    meter: Callable[[], CpuMeter] | None = None,
) -> Block:
    """Take steps for `seconds`. `step` returns the part of its time that is not to be counted."""
    block, clock = Block(), feed.clock
    cpu = meter() if meter else None
    start = before = clock()
    while True:
        batch = feed.next()
        fetched = clock()
        uncounted = step(batch)
        block.count += 1
        is_steady = feed.position > 1
        enough = block.count >= min_steps and (is_steady or bool(block.steps) or feed.batches_per_epoch == 1)
        elapsed = clock() - start
        done = (enough and (elapsed >= seconds or block.count >= max_steps)) or (is_steady and elapsed >= at_most)
        if done:
            synchronize()
        now = clock()
        if is_steady:
            block.steps.append(now - before - uncounted)
            block.waits.append(fetched - before)
        before = now
        if done:
            break
    block.seconds, block.cpu_seconds = now - start, cpu.seconds() if cpu else 0.0
    return block
