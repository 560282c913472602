"""Which stages of a pipeline run on the workers of a service, and which in the process that reads from them."""

import tensorflow as tf

from dsource.pipeline.tfdata.rebuild import OpaqueStageError, rebuild
from dsource.pipeline.tfdata.stage import Stage, read_pipeline
from dsource.profiling.service.servable import refusal, require_servable
from dsource.profiling.service.shares import BATCHES, LEFT_OUT, Shares, is_endless

_KEEP_BATCHES = LEFT_OUT | {"map", "prefetch", "shuffle", "repeat"}
# These need all the elements, in any order.
_GATHERING = frozenset({"group_by_window", "unique", "rebatch"})


class Division:
    """`finish(every share, mixed in any order)` has the examples, the spec and the length of `dataset`."""

    def __init__(self, dataset: tf.data.Dataset, count: int) -> None:
        self.root = read_pipeline(dataset)
        require_servable(self.root)
        self.shares = Shares(count)
        self._chain = [self.root]  # in the order that data flows
        while len((first := self._chain[0]).inputs) == 1 and (self.shares.divides(first) or _gathers(first)):
            self._chain.insert(0, first.inputs[0])
        self._cut = next(
            (index for index, stage in enumerate(self._chain) if index and self._needs_reader(stage)), len(self._chain)
        )
        for stage in self._off_chain():
            if (stage.kind == "repeat" and is_endless(stage)) or self._makes_other_batches(stage):
                raise refusal(stage, "comes ahead of a `concatenate`", "Put it after the `concatenate`.")

    @property
    def reader_stages(self) -> list[Stage]:
        return self._chain[self._cut :]

    def share(self, index: tf.Tensor) -> tf.data.Dataset:
        try:
            return self.shares.build(self._chain[self._cut - 1], index)
        except OpaqueStageError as error:
            raise refusal(error.stage, "cannot be divided", "Leave it out, or --service and --workers.") from None

    def finish(self, epoch: tf.data.Dataset) -> tf.data.Dataset:
        for stage in self._chain[1 : self._cut]:
            if stage.kind == "repeat" and is_endless(stage):
                epoch = epoch.repeat()
            elif self._makes_other_batches(stage):
                epoch = epoch.rebatch(stage.arguments["batch_size"], stage.arguments["drop_remainder"])
        for stage in self.reader_stages:
            epoch = rebuild(stage, [epoch])
        length = self.root.length
        return epoch.apply(tf.data.experimental.assert_cardinality(length)) if length >= 0 else epoch

    def _needs_reader(self, stage: Stage) -> bool:
        return _gathers(stage) or (self._makes_other_batches(stage) and not self._can_rebatch(stage))

    def _makes_other_batches(self, stage: Stage) -> bool:
        """Whether a short batch at the end of each share would change the epoch's length or lose examples."""
        if stage.kind not in BATCHES or self.shares.fills(stage):
            return False
        return stage.arguments["drop_remainder"] or stage.length != tf.data.UNKNOWN_CARDINALITY

    def _can_rebatch(self, batch: Stage) -> bool:
        """Whether what the workers make of this batch is still dense rows, one for each example."""
        later = self._chain[self._chain.index(batch) + 1 :]
        later = later[: next((index for index, stage in enumerate(later) if _gathers(stage)), None)]
        if any(stage.kind not in _KEEP_BATCHES for stage in later):
            return False
        for drop_remainder, rows in ((True, batch.arguments["batch_size"]), (False, None)):
            dataset = rebuild(batch, [batch.inputs[0].dataset], drop_remainder=drop_remainder)
            try:
                for stage in later:
                    dataset = rebuild(stage, [dataset]) if stage.kind == "map" else dataset
            except Exception:  # The user's function needs the batches that it was written for.
                return False
            if not all(_has_rows(spec, rows) for spec in tf.nest.flatten(dataset.element_spec)):
                return False
        return True

    def _off_chain(self) -> list[Stage]:
        """The divided stages on the branches of a `concatenate`."""
        found, waiting = [], [self._chain[0]]
        while waiting:
            if self.shares.divides(stage := waiting.pop()):
                found.append(stage)
                waiting += stage.inputs
        return found


def _gathers(stage: Stage) -> bool:
    # A `take` from an endless pipeline sets the number of steps. From a finite one, it chooses examples.
    return stage.kind in _GATHERING or (stage.kind == "take" and is_endless(stage.inputs[0]))


def _has_rows(spec: tf.TypeSpec, rows: int | None) -> bool:
    if not isinstance(spec, tf.TensorSpec) or not spec.shape.rank:
        return False
    return spec.shape[0] == rows and spec.shape[1:].is_fully_defined()
