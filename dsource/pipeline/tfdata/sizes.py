"""How many elements a stage yields and how large they are: from the graph where it says, and else from a sample."""

import itertools
import math
import operator
import os
import statistics
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol, TypeVar

import tensorflow as tf

from dsource.nest import Element, Specs
from dsource.pipeline.kinds import Yields
from dsource.pipeline.lengths import Length, length_of
from dsource.pipeline.tfdata.copies import Copier
from dsource.pipeline.tfdata.rebuild import can_rebuild
from dsource.pipeline.tfdata.stage import TfStage, yields_datasets
from dsource.reading import LimitedPass, pulse

T = TypeVar("T")

_PILOT_SECONDS = 0.05
_SAMPLE_ELEMENTS = 32
_SAMPLE_BYTES = 200_000_000
_MOST_FILES = 100_000
_RECORD_FRAME_BYTES = 16


class Run(Protocol):
    def __call__(self, read: Callable[[], T], /) -> T: ...


@dataclass(frozen=True)
class _Sample:
    element_bytes: float | None
    element_seconds: float


class Sizes:
    """Reads copies for about `seconds` a question, each by `run(read)`. With no `copier` it reads nothing."""

    def __init__(
        self,
        copier: Copier | None = None,
        seconds: float = 1.0,
        run: Run = operator.call,
    ) -> None:
        self._copier, self._seconds, self._run = copier, seconds, run
        # By dataset, which rewritten graphs share where they agree.
        self._samples: dict[tf.data.Dataset, _Sample] = {}
        self._counts: dict[tuple[tf.data.Dataset, int | None], tuple[int, bool]] = {}

    def length(self, stage: TfStage, *, once: Collection[TfStage] = ()) -> Length:
        return length_of(stage, self.measure, once=once)

    def measure(self, stage: TfStage, fed: Length) -> Length:
        """Return the length of a stage whose data decides it, when its input has the length `fed`."""
        is_whole_input = not stage.inputs or fed == self.length(stage.inputs[0])
        count = 0
        if is_whole_input:
            count, is_all = self._count(stage)
            if is_all:
                return Length.exactly(count)
        likely = None
        if fed.likely is not None and (ratio := self.yield_per_input(stage)) is not None:
            likely = ratio * fed.likely
        elif is_whole_input:
            likely = self.records_in_files(stage)
        most = math.inf
        if stage.traits.yields in (Yields.SOME, Yields.UNTIL):
            most = fed.most
        return Length(count, most, likely and max(likely, count))

    def yield_per_input(self, stage: TfStage) -> float | None:
        """Return how many elements the stage makes of each that it reads, judged by the first ones."""
        if not can_rebuild(stage) or stage.traits.yields is Yields.UNTIL:
            return None
        tries = (1024, 64)
        if stage.traits.yields is Yields.PARTS:
            tries = (4, 1)
        for taken in tries:
            count, is_all = self._count(stage, taken)
            if is_all:
                return count / min(taken, self.length(stage.inputs[0]).likely or taken)
        return None

    def element_bytes(self, stage: TfStage) -> float | None:
        """Return the mean size of an element's values. None if there is none to measure, or if they are datasets."""
        if stage.traits.batches and "batch_size" in stage.arguments:
            each = self.element_bytes(stage.inputs[0])
            return each and each * min(stage.arguments["batch_size"], length_of(stage.inputs[0]).most)
        size = fixed_bytes(stage.dataset.element_spec)
        if size is not None or yields_datasets(stage.dataset):
            return size
        if stage.traits.only_forwards or stage.traits.splits:
            return self.element_bytes(stage.inputs[0])
        return self._sample(stage).element_bytes

    def element_seconds(self, stage: TfStage) -> float:
        """Return the usual wait for an element, without the help of buffers."""
        return self._sample(stage).element_seconds

    def _unbuffered(self, stage: TfStage) -> tf.data.Dataset | None:
        if self._copier is None:
            return None
        dataset = self._copier.unbuffered(stage)
        if dataset is None:
            return self._copier.copy(stage)
        return dataset

    def _count(self, stage: TfStage, inputs_taken: int | None = None) -> tuple[int, bool]:
        """Return the elements that came in time, from all the input or its first ones, and whether that was all."""
        key = (stage.dataset, inputs_taken)
        if self._copier is None:
            return 0, False
        if key not in self._counts:
            dataset = self._unbuffered(stage)
            if inputs_taken is not None:
                head = self._unbuffered(stage.inputs[0])
                assert head is not None
                dataset = self._copier.copy_stage(stage, [head.take(inputs_taken)])
            self._counts[key] = self._run(lambda: _count_within(dataset, self._seconds))
        return self._counts[key]

    def _sample(self, stage: TfStage) -> _Sample:
        if self._copier is None:
            return _Sample(None, 0.0)
        if stage.dataset not in self._samples:
            dataset = self._unbuffered(stage)
            self._samples[stage.dataset] = self._run(lambda: _sample_within(dataset, self._seconds))
        return self._samples[stage.dataset]

    def records_in_files(self, stage: TfStage) -> float | None:
        """Estimate from the files' sizes the length of a stage that reads the records or lines of each file."""
        if self._copier is None or stage.inner is None:
            return None
        kinds = {each.kind for each in stage.inner.walk(inner=True) if each.inputs or each.traits.may_wait}
        size = self.element_bytes(stage)
        if kinds - {"flat_map"} not in ({"tfrecord"}, {"text_line"}) or not size:
            return None

        def total_bytes() -> int:
            total = 0
            for element in itertools.islice(self._unbuffered(stage.inputs[0]) or (), _MOST_FILES):
                pulse()
                name = tf.nest.flatten(element)[0].numpy()
                if isinstance(name, bytes) and os.path.isfile(name):  # noqa: PTH113
                    total += Path(os.fsdecode(name)).stat().st_size
            return total

        return self._run(total_bytes) // (size + _RECORD_FRAME_BYTES) or None


def fixed_bytes(spec: Specs) -> int | None:
    """Return the size of an element's values, if its spec alone fixes that."""
    total = 0
    for leaf in tf.nest.flatten(spec):
        is_dense = isinstance(leaf, tf.TensorSpec) and leaf.dtype not in (tf.string, tf.variant)
        if not is_dense or not leaf.shape.is_fully_defined():
            return None
        total += leaf.shape.num_elements() * leaf.dtype.size
    return total


def bytes_in(element: Element) -> int:
    """Return the size of the values in an element of tensors."""
    total = 0
    for tensor in tf.nest.flatten(element, expand_composites=True):
        if not tf.is_tensor(tensor) or tensor.dtype == tf.variant:
            continue
        if tensor.dtype == tf.string:
            total += int(tf.reduce_sum(tf.strings.length(tensor)))
        else:
            total += tensor.shape.num_elements() * tensor.dtype.size
    return total


def markers(dataset: tf.data.Dataset) -> tf.data.Dataset:
    """Return a zero for each element, to count in batches. A `next()` from Python costs more than many elements do."""
    return dataset.map(tf.autograph.experimental.do_not_convert(lambda *_: 0))


def _count_within(dataset: tf.data.Dataset, seconds: float) -> tuple[int, bool]:
    """Return how many elements come in about `seconds`, and whether that is all."""
    zeros = markers(dataset.ignore_errors())
    pilot = LimitedPass(zeros, seconds=_PILOT_SECONDS)
    count = sum(1 for _ in pilot)
    if pilot.limit is None:
        return count, True
    groups = LimitedPass(zeros.batch(count), seconds=seconds)
    return sum(map(len, groups)), groups.limit is None


def _sample_within(dataset: tf.data.Dataset, seconds: float) -> _Sample:
    sizes: list[int] = []
    waits: list[float] = []
    since = time.monotonic()
    for element in itertools.islice(dataset.ignore_errors(), _SAMPLE_ELEMENTS):
        pulse()
        waits.append(time.monotonic() - since)
        sizes.append(bytes_in(element))
        if sum(sizes) > _SAMPLE_BYTES or sum(waits[1:]) > seconds:
            break
        since = time.monotonic()
    if not sizes:
        return _Sample(None, 0.0)
    return _Sample(statistics.fmean(sizes), statistics.median(waits[1:] or [0.0]))
