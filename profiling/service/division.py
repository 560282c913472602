"""Which stages of a pipeline run on the workers of a service, and which in the process that reads from them."""

import itertools
from collections.abc import Callable

import tensorflow as tf

from dsource.pipeline.kinds import Yields
from dsource.pipeline.lengths import finite_length, is_endless
from dsource.pipeline.randomness import reshuffles
from dsource.pipeline.stage import Stage
from dsource.pipeline.tfdata.rebuild import OpaqueStageError, rebuild
from dsource.pipeline.tfdata.stage import TfStage
from dsource.profiling.service.parts import Parts, refusal, repeats_forever

CopyStage = Callable[[TfStage, list[tf.data.Dataset]], tf.data.Dataset]


class Division:
    """`finish(every part, mixed in any order)` has the examples, the spec and the length of the pipeline."""

    def __init__(self, root: TfStage, count: int) -> None:
        for stage in root.walk():
            _require_servable(stage)
        self.root, self.parts = root, Parts(count)
        chain = [root]  # in the order that data flows
        while len(chain[0].inputs) == 1 and (self.parts.divides(chain[0]) or _gathers(chain[0])):
            chain.insert(0, chain[0].inputs[0])
        self._check_branches(chain[0])
        self._worker_stages, self.reader_stages = chain[:1], chain[1:]
        while self.reader_stages and not self._needs_reader(*self.reader_stages):
            self._worker_stages.append(self.reader_stages.pop(0))

    def part(self, index: tf.Tensor) -> tf.data.Dataset:
        try:
            return self.parts.build(self._worker_stages[-1], index)
        except OpaqueStageError as error:
            raise refusal(error.stage, "cannot be divided", "Leave it out, or --service and --workers.") from None

    def finish(self, epoch: tf.data.Dataset, copy_stage: CopyStage = rebuild) -> tf.data.Dataset:
        for stage in self._worker_stages[1:]:
            if repeats_forever(stage):
                epoch = epoch.repeat()
            elif self._makes_other_batches(stage):
                epoch = epoch.rebatch(stage.arguments["batch_size"], stage.arguments["drop_remainder"])
        for stage in self.reader_stages:
            epoch = copy_stage(stage, [epoch])
        length = finite_length(self.root)
        if length is None:
            return epoch
        return epoch.apply(tf.data.experimental.assert_cardinality(length))

    def _needs_reader(self, stage: TfStage, *later: TfStage) -> bool:
        if self._makes_other_batches(stage):
            return not _can_rebatch(stage, list(itertools.takewhile(lambda each: not _gathers(each), later)))
        return _gathers(stage)

    def _makes_other_batches(self, stage: Stage) -> bool:
        """Return whether a short batch at the end of each part would change the epoch's length or lose examples."""
        if not (stage.traits.batches and self.parts.divides(stage)) or self.parts.fills(stage):
            return False
        return stage.arguments["drop_remainder"] or stage.stated_length is not None

    def _check_branches(self, stage: Stage) -> None:
        """Refuse what the reader would have to finish on just one branch of a `concatenate`."""
        if self.parts.divides(stage):
            if repeats_forever(stage) or self._makes_other_batches(stage):
                raise refusal(stage, "comes ahead of a `concatenate`", "Put it after the `concatenate`.")
            for feeder in stage.inputs:
                self._check_branches(feeder)


def _require_servable(stage: Stage) -> None:
    effects = stage.effects
    if effects.runs_python:
        cause = "calls Python (numpy_function, py_function or a generator), which workers do not have"
        raise refusal(stage, cause, "Write it with TensorFlow ops, or leave out --service and --workers.")
    if stage.kind == "data_service":
        raise refusal(stage, "already reads from a service", "Leave out --service and --workers.")
    if effects.writes_variables and not effects.draws_from_seed:
        raise refusal(stage, "writes a variable, and each worker would write a copy", "Move that state into the model.")
    is_seeded = effects.draws_in_sequence or effects.writes_variables
    if effects.draws and is_seeded and not any(map(reshuffles, stage.walk())):
        cause = (
            "draws seeded random numbers, which a worker starts again in each epoch, so every example would get the "
            "same ones each time"
        )
        raise refusal(stage, cause, "Shuffle ahead of it.")


def _gathers(stage: Stage) -> bool:
    # A `take` from an endless pipeline sets the number of steps. From a finite one, it chooses examples.
    return stage.traits.gathers or (stage.traits.yields is Yields.FIRST and is_endless(stage.inputs[0]))


def _can_rebatch(batch: TfStage, later: list[TfStage]) -> bool:
    """Return whether what the later stages make of this batch is still dense rows, one for each example."""
    if not all(stage.traits.is_one_for_one or stage.traits.only_forwards for stage in later):
        return False
    for drop_remainder, rows in ((True, batch.arguments["batch_size"]), (False, None)):
        dataset = rebuild(batch, [batch.inputs[0].dataset], drop_remainder=drop_remainder)
        try:
            for stage in later:
                if stage.traits.reads_values:
                    dataset = rebuild(stage, [dataset])
        except Exception:  # The user's function needs the batches that it was written for.
            return False
        if not all(_has_rows(spec, rows) for spec in tf.nest.flatten(dataset.element_spec)):
            return False
    return True


def _has_rows(spec: tf.TypeSpec, rows: int | None) -> bool:
    if not isinstance(spec, tf.TensorSpec) or not spec.shape.rank:
        return False
    return spec.shape[0] == rows and spec.shape[1:].is_fully_defined()
