"""Data that is a tf.data.Dataset."""

import contextlib
import dataclasses
import tempfile
from pathlib import Path
from typing import Any, Self

import tensorflow as tf

from dsource import DataSource
from dsource.adapt import DEFAULT_BATCH_SIZE, BareSource
from dsource.errors import DsourceError
from dsource.infer import looks_batched
from dsource.modes import Mode
from dsource.pipeline.tfdata.stage import Stage, read_pipeline
from dsource.pipeline.tfdata.stalls import diagnose_stall, pipeline_error
from dsource.profiling.audit.structural import structural_findings
from dsource.profiling.measure.pipeline import Blame, Pipeline
from dsource.profiling.measure.stages import report_stages
from dsource.profiling.probes.costs import Cost, costs_of
from dsource.profiling.probes.steady import StandIn, steady_stand_in
from dsource.profiling.reports.record import Finding
from dsource.profiling.watchdog import Pulse
from dsource.spec import as_specs

_BATCHING = {"batch", "padded_batch", "dense_to_sparse_batch"}
_KEEP_EXAMPLES = {"map", "prefetch", "shuffle", "cache", "with_options", "assert_cardinality", "rebatch"}


@dataclasses.dataclass(kw_only=True)
class TfPipeline(Pipeline):
    root: Stage  # as the user wrote it
    timed_root: Stage  # with its caches replaced
    stand_in: StandIn

    @classmethod
    def of(cls, source: DataSource, mode: Mode, batch_size: int | None, dataset: Any, *, needs_batches: bool) -> Self:
        notes = []
        is_batched = _is_batched(dataset) if isinstance(source, BareSource) else not _ignores_batch_size(dataset)
        if needs_batches and not is_batched:
            batch_size, is_batched = batch_size or DEFAULT_BATCH_SIZE, True
            dataset = dataset.batch(batch_size)
            source, mode = BareSource(dataset), Mode.TRAIN
            notes.append(f"The data set is not batched, so it was profiled with .batch({batch_size}) added.")
        elif not is_batched:
            notes.append("The data set is not batched, so these times are for single elements.")
        root = read_pipeline(dataset)
        shuffles = any(stage.kind == "shuffle" for stage in root.walk())
        trees: dict[str, Any] = {"root": root, "timed_root": root, "stand_in": StandIn(dataset)}
        return cls(source, mode, batch_size, dataset, notes, is_batched, shuffles, **trees)

    def steady_state(self, seconds: float, pulse: Pulse, cleanup: contextlib.ExitStack) -> None:
        folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True)))
        self.stand_in = steady_stand_in(self.root, seconds, folder, pulse)
        self.batches, self.may_be_filling = self.stand_in.dataset, self.stand_in.may_be_filling
        if self.batches is not self.root.dataset:
            self.timed_root = read_pipeline(self.batches)
        if self.stand_in.partly_filled:
            self.notes.append("The cache was filled in part and read in a loop, as if all the data fitted in it.")

    def batches_per_epoch(self) -> int | None:
        return self.timed_root.length if self.timed_root.length > 0 else None

    def count_examples(self, observed: int | None) -> int | None:
        stage = self.root
        if stage.length == tf.data.INFINITE_CARDINALITY:
            return None
        if not self.is_batched:
            return stage.length if stage.length >= 0 else None
        if observed is not None:
            return observed
        while stage.kind in _KEEP_EXAMPLES:
            stage = stage.inputs[0]
        if stage.kind in _BATCHING and stage.length >= 0:
            is_even = stage.arguments.get("drop_remainder")
            return stage.length * stage.arguments["batch_size"] if is_even else stage.inputs[0].length
        return None

    def blame(self, seconds: float, pulse: Pulse, *, input_ms: float, is_steady: bool, cores_busy: float) -> Blame:
        root = self.timed_root
        costs = costs_of(root, seconds, pulse, input_ms if is_steady else None)
        stages, choke = report_stages(root, costs)
        if _unreached(costs):
            self.notes.append("Stages were timed in only one part of a concatenate. Profile the idle part by itself.")
        caches = [stage for stage in root.walk() if stage.kind == "cache" and stage in costs]
        fills = zip(self.stand_in.fill_ms_per_element, caches, strict=False)
        filling = sum(ms * costs[cache].elements for ms, cache in fills)
        return Blame(stages, choke, max(filling, input_ms) if filling else None)

    def findings(self) -> tuple[Finding, ...]:
        return structural_findings(self.root, self.mode)

    def diagnose_stall(self) -> str:
        return diagnose_stall(self.timed_root)

    def explain(self, error: Exception) -> DsourceError:
        return pipeline_error(self.timed_root, error)


def _unreached(costs: dict[Stage, Cost]) -> bool:
    """Whether a `concatenate` read from only one of its inputs."""
    joins = (stage for stage in costs if stage.kind == "concatenate")
    return any(not costs.keys() & set(branch.walk()) for stage in joins for branch in stage.inputs)


def _ignores_batch_size(dataset: tf.data.Dataset) -> bool:
    """A source that was asked for batches is believed, unless it has scalars and never batches."""
    has_scalars = any(hasattr(spec, "shape") and spec.shape.rank == 0 for spec in tf.nest.flatten(dataset.element_spec))
    return has_scalars and not _is_batched(dataset)


def _is_batched(dataset: tf.data.Dataset) -> bool:
    """By the last stage that batches or unbatches, or else by shapes."""
    stage = read_pipeline(dataset)
    while stage.inputs and stage.kind not in (*_BATCHING, "unbatch", "group_by_window"):
        stage = stage.inner or stage.inputs[-1]
    if stage.inputs:
        return stage.kind != "unbatch"
    specs = [spec for spec in tf.nest.flatten(dataset.element_spec) if hasattr(spec, "shape")]
    return not any(spec.shape.rank == 0 for spec in specs) and (
        any(spec.shape.rank is None for spec in specs) or looks_batched(as_specs(specs))
    )
