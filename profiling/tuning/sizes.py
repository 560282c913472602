"""How many elements a step yields in an epoch, and how large they are: exact where tf.data knows, else sampled."""

import math
from collections.abc import Collection
from typing import Any

import tensorflow as tf

from dsource.pipeline.tfdata.rebuild import can_rebuild
from dsource.profiling.tuning.copies import Copier
from dsource.profiling.tuning.facts import TRANSPARENT, is_finished_file_cache
from dsource.profiling.tuning.plan import Step
from dsource.profiling.tuning.reader import Reader
from dsource.profiling.tuning.samples import BYTES_PER_TENSOR, bytes_of

_PILOT_SECONDS = 0.05
_PROBE_SECONDS = 1.0
_READS_TO_THE_END = (
    *("map", "filter", "batch", "padded_batch", "unbatch", "rebatch", "shuffle", "cache", "flat_map", "interleave"),
    *("skip", "shard", "scan", "window", "group_by_window", "unique", "ignore_errors", "repeat", "concatenate"),
    *TRANSPARENT,
)


class Sizes:
    def __init__(self, reader: Reader, copy: Copier) -> None:
        self._reader, self._copy = reader, copy.part
        self._yields: dict[object, tuple[float, bool] | None] = {}
        self._bytes: dict[tuple[object, str], float | None] = {}

    def length(self, step: Step, *, at_most: bool = False, once: Collection[Step] = ()) -> float | None:
        """Infinite if endless, None if unknown. `at_most` trusts no sample of a filter. `once` are repeats to skip."""
        if step.length != tf.data.UNKNOWN_CARDINALITY and not any(repeat in step.steps() for repeat in once):
            return math.inf if step.length == tf.data.INFINITE_CARDINALITY else step.length
        if not can_rebuild(step):
            found = self._yield(step, None)
            return found[0] if found else None
        lengths = [self.length(feeder, at_most=at_most, once=once) for feeder in step.inputs]
        known = [length for length in lengths if length is not None]
        if step.kind == "take" and step.arguments["count"] >= 0:
            return min([step.arguments["count"], *known])
        return self._from_inputs(step, known, at_most, once) if len(known) == len(lengths) else None

    def _from_inputs(self, step: Step, lengths: list[float], at_most: bool, once: Collection[Step]) -> float | None:
        length = lengths[0]
        match step.kind:
            case "zip" | "sample_from_datasets" | "concatenate":
                return min(lengths) if step.kind == "zip" else sum(lengths[step.kind != "concatenate" :])
            case "repeat":
                count = step.arguments["count"]
                return length if step in once else math.inf if count < 0 else length * count
            case "batch" | "padded_batch":
                return length / step.arguments["batch_size"]
            case kind if kind in (*TRANSPARENT, "map", "shuffle", "cache", "scan", "take") or length in (0, math.inf):
                return length
        found = self._yield(step, length)
        if at_most and step.kind in ("filter", "ignore_errors", "unique", "take_while") and not (found and found[1]):
            return length
        return found[0] * length if found else None

    def _yield(self, step: Step, inputs: float | None) -> tuple[float, bool] | None:
        """Elements per input element, or in all for a source; and whether the whole input was seen."""
        if step.key not in self._yields:
            self._yields[step.key] = self._probe(step, inputs)
        return self._yields[step.key]

    def _probe(self, step: Step, inputs: float | None) -> tuple[float, bool] | None:
        if inputs is None:
            count = self._count_in_time(self._copy(step))
            return None if count is None else (count, True)
        for taken in (4, 1) if step.kind in ("flat_map", "interleave", "unbatch") else (1024, 64):
            head = self._copy(step.inputs[0]).take(taken)
            if (count := self._count_in_time(self._copy(step, {step.inputs[0]: head}))) is not None:
                return count / min(taken, inputs), taken >= inputs
        return None

    def _count_in_time(self, dataset: tf.data.Dataset) -> int | None:
        head = self._reader.timed(dataset, _PILOT_SECONDS)
        if head.is_whole:
            return head.count
        # In groups, since a `next()` from Python costs more than many elements do.
        groups = dataset.map(_nothing).batch(max(1, int(head.rate * _PILOT_SECONDS)))
        sample = self._reader.sample(
            groups.concatenate(tf.data.Dataset.from_tensors(tf.zeros([0], tf.int32))), 1 << 30, _PROBE_SECONDS
        )
        return sum(len(group) for (group,) in sample) if len(sample[-1][0]) == 0 else None

    def record(
        self, step: Step, *, seconds: float, most_bytes: float, most: float = math.inf, file: str = ""
    ) -> tuple[tf.data.Dataset, int]:
        """A full cache of the elements that the step yields in about `seconds`, and their number."""
        head = self._reader.timed(self._copy(step), _PILOT_SECONDS, most=most)
        affordable = head.count + 1 if head.is_whole else head.rate * seconds
        count = max(2, int(min(most, affordable, most_bytes / (self.element_bytes(step) or 1))))
        cache = self._copy(step).take(count).cache(file)
        return cache, self._reader.run(lambda pulse: int(cache.reduce(tf.constant(0, tf.int64), _count_one)))

    def element_bytes(self, step: Step) -> float | None:
        """None for an empty step, and for elements that are datasets."""
        key = (step.key, repr(step.dataset.element_spec))
        if key not in self._bytes:
            specs = tf.nest.flatten(step.dataset.element_spec)
            if any(isinstance(spec, tf.data.DatasetSpec) for spec in specs):
                return None
            is_static = all(isinstance(s, tf.TensorSpec) and s.shape.is_fully_defined() for s in specs)
            if is_static and all(spec.dtype != tf.string for spec in specs):
                return sum(spec.shape.num_elements() * spec.dtype.size + BYTES_PER_TENSOR for spec in specs)
            sample = self._reader.sample(self._copy(step), 64, seconds=0.1)
            self._bytes[key] = sum(map(bytes_of, sample)) / len(sample) if sample else None
        return self._bytes[key]

    def total_bytes(self, step: Step) -> float | None:
        length = self.length(step, at_most=True)
        size = self.element_bytes(step) if length is not None else None
        return None if length is None or size is None else math.ceil(length) * size if length < math.inf else math.inf

    def bytes_per_input(self, step: Step) -> float | None:
        """What an interleave or flat_map makes of one input element."""
        found = self._yield(step, self.length(step.inputs[0]) or math.inf)
        size = self.element_bytes(step) if found else None
        return found[0] * size if found and size is not None else None

    def is_read_to_the_end(self, plan: Step, step: Step) -> bool:
        """A cache that is not is thrown away."""
        length = self.length(step)
        if length == math.inf:
            return False
        for later in plan.after(step):
            if later.kind == "repeat" and later.arguments["count"] != 0:
                needed = self.length(plan, once=[later])
                whole = self.length(plan)
                return needed is not None and whole is not None and whole > needed
            if later.kind == "zip":
                branch = next(feeder for feeder in later.inputs if step in feeder.steps())
                others = [self.length(feeder) for feeder in later.inputs if feeder is not branch]
                if branch.length < 0 or any(other is None or other < branch.length for other in others):
                    return False
            elif later.kind not in _READS_TO_THE_END:
                return False
        return True

    def filling_caches(self, plan: Step) -> list[Step]:
        """The caches that the first epoch fills and later ones read."""
        caches = [step for step in plan.steps() if step.kind == "cache"]
        finished = [hidden for cache in caches if is_finished_file_cache(cache) for hidden in cache.steps()]
        return [cache for cache in caches if cache not in finished and self.is_read_to_the_end(plan, cache)]


@tf.autograph.experimental.do_not_convert
def _nothing(*element: Any) -> int:
    return 0


@tf.autograph.experimental.do_not_convert
def _count_one(total: tf.Tensor, element: Any) -> tf.Tensor:
    return total + 1
