"""How many elements a stage yields, what they are batches of, and whether a cache is ever read to its end."""

import enum
import itertools
import math
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from dsource.pipeline.kinds import Holds, Yields
from dsource.pipeline.stage import Stage

S = TypeVar("S", bound=Stage)


@dataclass(frozen=True)
class Length:
    """What is known of a number of elements: its bounds, and the best estimate if there is one."""

    least: float = 0
    most: float = math.inf
    likely: float | None = None

    @classmethod
    def exactly(cls, count: float) -> "Length":
        return cls(count, count, count)

    @property
    def exact(self) -> float | None:
        """The number, if it is certain."""
        if self.least == self.most:
            return self.least
        return None


# Given a stage whose length the table leaves open, and the length of its input, it reads some data to find out.
Measure = Callable[[Any, Length], Length]


def length_of(stage: Stage, measure: Measure | None = None, *, once: Collection[Stage] = ()) -> Length:
    """Return the number of elements in an epoch. The repeats in `once` count as a single pass."""
    is_shortened = bool(once) and any(earlier in once for earlier in stage.walk())
    if stage.stated_length is not None and not is_shortened:
        return Length.exactly(stage.stated_length)
    fed = [length_of(feeder, measure, once=once) for feeder in stage.inputs]
    if stage in once:
        return fed[0]
    length = _by_the_table(stage, fed)
    if length is not None:
        return length
    if stage.inner and is_endless(stage.inner):
        return Length.exactly(math.inf)
    if fed and stage.traits.yields is not Yields.UNTIL and any(each.least == math.inf for each in fed):
        return Length.exactly(math.inf)
    main = next(iter(fed), Length())
    if measure:
        return measure(stage, main)
    if stage.traits.yields in (Yields.SOME, Yields.UNTIL):
        return Length(most=main.most)
    return Length()


def is_endless(stage: Stage) -> bool:
    return length_of(stage).least == math.inf


def _by_the_table(stage: Stage, fed: list[Length]) -> Length | None:
    """Return the length that follows from the kind and arguments of a stage, or None if its data decides."""
    arguments = stage.arguments
    match stage.traits.yields:
        case Yields.AS_MANY:
            return fed[0]
        case Yields.BATCHES if "batch_size" in arguments:
            return _combined(lambda n: _batches(n, arguments["batch_size"], arguments.get("drop_remainder")), fed)
        case Yields.FIRST | Yields.ALL_BUT_FIRST | Yields.REPEATS if "count" in arguments:
            return _counted(stage, fed[0])
        case Yields.FIRST:
            return Length(most=fed[0].most)
        case Yields.EVERY_NTH if "num_shards" in arguments and "index" in arguments:
            return _combined(lambda n: _batches(max(0, n - arguments["index"]), arguments["num_shards"]), fed)
        case Yields.SHORTEST:
            return _combined(lambda *counts: min(counts), fed)
        case Yields.ALL_INPUTS:
            return _combined(lambda *counts: sum(counts), fed)
        case Yields.MIXTURE:
            everything = _combined(lambda selected, *counts: min(selected, sum(counts)), fed)
            if arguments.get("stop_on_empty_dataset"):
                return Length(min(each.least for each in fed), everything.most, everything.likely)
            return everything
    return None


def _counted(stage: Stage, fed: Length) -> Length:
    """Return the length after a take, skip or repeat. A negative count stands for no limit."""
    count = stage.arguments["count"]
    if count < 0:
        count = math.inf
    if stage.traits.yields is Yields.FIRST:
        taken = _combined(lambda n: min(n, count), [fed])
        if taken.likely is None and count < math.inf:
            return Length(taken.least, taken.most, taken.most)
        return taken
    if stage.traits.yields is Yields.ALL_BUT_FIRST:
        return _combined(lambda n: max(0, n - count), [fed])
    if count == 0 or fed.most == 0:
        return Length.exactly(0)
    if count == math.inf:
        return Length.exactly(math.inf)
    return _combined(lambda n: n * count, [fed])


def _combined(rule: Callable[..., float], lengths: list[Length]) -> Length:
    """Apply a rule that never falls as its arguments grow to both bounds and to the estimate."""
    estimates = [length.likely for length in lengths]
    likely = None
    if None not in estimates:
        likely = rule(*estimates)
    return Length(rule(*(length.least for length in lengths)), rule(*(length.most for length in lengths)), likely)


def _batches(count: float, size: int, drop_remainder: bool | None = False) -> float:
    if count == math.inf:
        return count
    if drop_remainder:
        return count // size
    return math.ceil(count / size)


def batching(root: S) -> S | None:
    """Return the stage that makes the batches which `root` yields, if they reach it whole."""
    for stage in reversed(root.trunk()):
        if stage.traits.batches:
            return stage
        if stage.traits.yields in (Yields.PARTS, Yields.GROUPS, Yields.ALL_INPUTS, Yields.MIXTURE, Yields.UNKNOWN):
            break
    return None


def yields_batches(root: Stage) -> bool | None:
    """Return whether the elements are batches, by the last stage that groups or unbatches. None if there is none."""
    stage = root
    while stage.inputs:
        if stage.traits.batches or (stage.traits.yields is Yields.GROUPS and stage.traits.holds is Holds.SUMMARY):
            return True
        if stage.kind == "unbatch":
            return False
        if stage.traits.yields is Yields.PARTS:  # A batch that its function makes may as well be one sequence.
            break
        stage = stage.inputs[-1]
    return None


def examples_per_epoch(root: Stage) -> int | None:
    """Return how many examples the batches of one epoch hold, if the graph says."""
    stage = root
    while stage.traits.is_one_for_one or stage.kind == "rebatch":
        stage = stage.inputs[0]
    batches = finite_length(stage)
    if not stage.traits.batches or batches is None:
        return None
    if stage.arguments.get("drop_remainder"):
        return batches * stage.arguments["batch_size"]
    return finite_length(stage.inputs[0])


def examples_per_pass(root: Stage) -> int | None:
    """Return the examples in an epoch, or in one pass over the data that an endless pipeline repeats."""
    for stage in reversed(root.trunk()):
        length = finite_length(stage)
        if length is not None:
            batch = batching(stage)
            return (batch and finite_length(batch.inputs[0])) or length
        if stage.traits.yields not in (Yields.AS_MANY, Yields.BATCHES, Yields.REPEATS, Yields.SHORTEST):
            break
    return None


def finite_length(stage: Stage) -> int | None:
    """Return the number of elements, if it is certain and not endless."""
    count = length_of(stage).exact
    if count is None or count == math.inf:
        return None
    return int(count)


@dataclass(frozen=True)
class Demand(Generic[S]):
    """The most elements that one epoch asks of a stage."""

    count: float | None = math.inf  # None if `limiter` stops reading, but the graph does not say when
    limiter: S | None = None
    is_sure: bool = True  # False if a join may stop at the end of another branch, whose length is unknown


def demand_on(root: S, stage: S, measure: Measure | None = None) -> Demand[S]:
    """Return how far the stages after `stage` read it in one epoch of `root`."""
    demand: Demand[S] = Demand()
    for reader, feeder in itertools.pairwise(root.path_to(stage)):
        demand = _passed_up(demand, reader, feeder, measure)
        available = feeder.stated_length
        if demand.count is not None and available is not None and demand.count > available:
            demand = Demand(is_sure=demand.is_sure)
    return demand


def _passed_up(demand: Demand[S], reader: S, feeder: S, measure: Measure | None) -> Demand[S]:
    """Return what `reader` asks of `feeder` in order to meet `demand`."""
    limit = _own_limit(reader, feeder, measure)
    is_sure = demand.is_sure and limit.is_sure
    count = demand.count
    if count is not None and count < math.inf:
        count = _elements_needed(reader, count)
    most = math.inf if count is None else count
    if count == math.inf or (limit.count is not None and limit.count < most):
        return Demand(limit.count, limit.limiter, is_sure)
    return Demand(count, demand.limiter, is_sure)


def _own_limit(reader: S, feeder: S, measure: Measure | None) -> Demand[S]:
    """Return where `reader` stops reading `feeder`, however much is asked of it."""
    match reader.traits.yields:
        case Yields.FIRST if reader.arguments.get("count", 0) >= 0:
            return Demand(reader.arguments.get("count"), reader)
        case Yields.UNTIL:
            return Demand(None, reader)
        case Yields.MIXTURE:
            return Demand(is_sure=is_endless(reader.inputs[0]) and not reader.arguments.get("stop_on_empty_dataset"))
        case Yields.SHORTEST:
            others = [length_of(other, measure) for other in reader.inputs if other is not feeder]
            own = length_of(feeder)
            shortest = min((other.most for other in others), default=math.inf)
            if shortest + 1 < own.least:
                return Demand(shortest + 1, reader)
            return Demand(is_sure=all(other.least >= own.most for other in others))
    return Demand()


def _elements_needed(reader: Stage, count: float) -> float | None:
    """Return how many elements `reader` reads to give `count`, or None if its data decides."""
    arguments = reader.arguments
    size = arguments.get("buffer_size", -1)
    match reader.traits.yields:
        case Yields.AS_MANY if reader.traits.is_random and size <= 0:  # The buffer takes all that there is.
            return math.inf
        case Yields.AS_MANY if reader.traits.is_random:
            return count + size - 1
        case Yields.AS_MANY if reader.traits.holds is Holds.BUFFER:
            return count + max(size, 2)
        case Yields.AS_MANY | Yields.FIRST | Yields.REPEATS | Yields.SHORTEST:
            return count
        case Yields.BATCHES if "batch_size" in arguments:
            return count * arguments["batch_size"]
        case Yields.ALL_BUT_FIRST if arguments.get("count", -1) >= 0:
            return count + arguments["count"]
    return None


class Filling(enum.IntEnum):
    """Whether an epoch reads a stage to its end. A cache that is not read to its end is thrown away."""

    NEVER = 0
    DOUBTFUL = 1  # a later stage stops reading, perhaps before the end
    LIKELY = 2  # only a join with a branch of unknown length could stop it
    SURE = 3


def filling_of(root: S, stage: S, measure: Measure | None = None) -> Filling:
    """Return whether one epoch of `root` would complete a cache that is, or directly follows, `stage`."""
    if is_endless(stage):
        return Filling.NEVER
    demand = demand_on(root, stage, measure)
    if demand.count is None:
        return Filling.DOUBTFUL
    if demand.count < math.inf:
        length = length_of(stage, measure)
        if demand.count < length.least:
            return Filling.NEVER
        # Asked for just as many as it has, a cache sees that it is complete only if it knows its length.
        if demand.count <= length.most and demand.count != stage.stated_length:
            return Filling.DOUBTFUL
    if demand.is_sure:
        return Filling.SURE
    return Filling.LIKELY


def replays(root: S, stage: S) -> bool:
    """Return whether `stage` is a store that, from the second epoch of `root` on, replays what it got in the first."""
    return stage.traits.stores and (stage.is_finished or filling_of(root, stage) >= Filling.LIKELY)


def store_after(root: S, stage: S) -> S | None:
    """Return the first store that replays what `stage` gave in the first epoch. One in a function lasts one call."""
    outer = set(root.walk())
    for later in root.downstream(stage):
        if later in outer and replays(root, later):
            return later
    return None
