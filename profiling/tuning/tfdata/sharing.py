"""Whether an edit is sound for the other pipelines that its lines serve, such as the one for validation.

The rewrite has shown that for the pipeline in hand. It carries over where another has the same stages in the edited
places. A cache depends on all that comes before it, so that is examined anew.
"""

from collections.abc import Iterator, Sequence

import tensorflow as tf

from dsource.cells import on_line
from dsource.elements import is_tf_dataset
from dsource.pipeline.construction import Made
from dsource.pipeline.randomness import is_repeatable, may_be_repeatable, reshuffles
from dsource.pipeline.tfdata.hooks import site_of
from dsource.pipeline.tfdata.stage import TfStage, read_pipeline, unwrap
from dsource.profiling.tuning.changes import REMADE
from dsource.profiling.tuning.safety.hazard import Hazard
from dsource.profiling.tuning.safety.surroundings import Surroundings
from dsource.profiling.tuning.source.operations import AlsoSet, Anchor, Call, Insert, Move, Operation, SetArguments
from dsource.profiling.tuning.tfdata.edits import anchor
from dsource.profiling.tuning.tfdata.hazards import Hazards
from dsource.profiling.tuning.tfdata.plan import PlanStage, as_plan
from dsource.profiling.tuning.tfdata.proposal import Proposal, Situation
from dsource.units import format_bytes


class OtherPipelines:
    def __init__(
        self,
        original: PlanStage,
        made: Sequence[Made],
        situation: Situation,
        hazards: Hazards,
        surroundings: Surroundings,
    ) -> None:
        self._original, self._made, self._situation = original, made, situation
        self._hazards, self._surroundings = hazards, surroundings
        self._own = {stage.node for stage in original.walk()}
        self._read: dict[tf.data.Dataset, PlanStage] = {}

    def harm(self, proposal: Proposal, also_set: AlsoSet) -> str | None:
        """Return why the proposal must not be written, or None if it suits every pipeline that has been built."""
        for call, name in also_set.items():
            if call:
                return f"The setting of `{name}` is used {on_line(call.file, call.line)} too."
            if any(name in stage.arguments for stage in self._other_stages()):
                return f"Another pipeline may take its `{name}` from the same setting."
        for operation in proposal.operations:
            if isinstance(operation, Insert) and operation.stores and self._is_built_each_epoch(operation.call):
                return REMADE
            if not operation.suits_any_pipeline:
                for reason in self._reasons(operation, proposal):
                    return f"That line serves another pipeline too, {reason}."
            for hazard in filter(None, self._hazards_to_others(operation, proposal)):
                return f"That line serves another pipeline too. {hazard.reason}"
        return None

    def _hazards_to_others(self, operation: Operation, proposal: Proposal) -> Iterator[Hazard | None]:
        others = self._stages_at(operation.call)
        if isinstance(operation, Insert) and operation.stores:
            yield from map(self._hazards.when_cached, others)
        elif proposal.parallel:
            yield self._hazards.on_threads(others)

    def _is_built_each_epoch(self, call: Anchor) -> bool:
        built = {stage.dataset for stage in self._original.walk() if anchor(stage) == call}
        records = [made for made in self._made if is_tf_dataset(made.value) and made.value in built]
        return any(self._surroundings.repeats_each_epoch(made.callers) for made in records)

    def _reasons(self, operation: Operation, proposal: Proposal) -> Iterator[str]:
        others = self._stages_at(operation.call)
        if isinstance(operation, Insert) and operation.stores:
            if operation.is_before:
                others = [stage.inputs[0] for stage in others]
            yield from self._against_cache(others, proposal)
            return
        if others and not _skips_errors(self._original) and any(map(_skips_errors, self._readers(others))):
            yield "which skips errors, and would then skip other elements"
        for call in (operation.call, *getattr(operation, "across", ())):
            for own in [stage for stage in self._original.stages() if anchor(stage) == call][-1:]:
                for other in self._stages_at(call):
                    if not _is_alike(own, other, in_full=not isinstance(operation, SetArguments)):
                        yield f"in which {other.located()} does other work"
        if isinstance(operation, Move):
            yield from self._against_move(operation)

    def _against_move(self, move: Move) -> Iterator[str]:
        """Another pipeline must not branch off between the stages that change places."""
        calls = {move.call, *move.across}
        changed = calls - {move.call if move.is_ahead else move.to}
        for stage in self._other_stages():
            for feeder in stage.inputs:
                if feeder.node in self._own and anchor(feeder) in changed and stage.site and anchor(stage) not in calls:
                    yield f"which branches off after {feeder.located()}"

    def _against_cache(self, others: list[PlanStage], proposal: Proposal) -> Iterator[str]:
        sizes, budget = self._situation.sizes, self._situation.settings.memory_budget
        passed = {call for each in proposal.operations for call in getattr(each, "across", ())}
        is_safe = may_be_repeatable if "cache_python" in proposal.needs else is_repeatable
        shuffles_again = "reorder" in proposal.needs
        total = 0.0
        for other in others:
            stages = [stage for stage in other.stages() if anchor(stage) not in passed]
            if shuffles_again and not any(map(reshuffles, stages)):
                yield "which is not shuffled"
            for stage in stages:
                if stage.kind == "repeat" or not (is_safe(stage) or (shuffles_again and stage.kind == "shuffle")):
                    yield f"in which a cache would freeze {stage.located()}"
            for repeat in reversed(list(other.data_stages("repeat"))):  # The cache will come before it.
                other = other.replacing(repeat, repeat.inputs[0])
            size = sizes.cache_memory(other)
            if size is None:
                yield "whose size is unknown"
            total += size or 0
        if others and proposal.replayed and total + (sizes.cache_memory(proposal.replayed) or 0) > budget:
            yield f"whose cache of {format_bytes(total)} would pass the memory budget"

    def _stages_at(self, call: Anchor) -> list[PlanStage]:
        """Return the last stage that each other run of that call has built."""
        own_runs = {stage.site.number for stage in self._original.walk() if stage.site}
        found = {}
        for dataset in self._datasets() if isinstance(call, Call) else ():
            site = site_of(dataset)
            if site and site.number not in own_runs and anchor(TfStage(kind="", dataset=dataset, site=site)) == call:
                found[site.number] = dataset
        return list(map(self._stage, found.values()))

    def _datasets(self) -> list[tf.data.Dataset]:
        return [made.value for made in self._made if is_tf_dataset(made.value)]

    def _stage(self, dataset: tf.data.Dataset) -> PlanStage:
        if dataset not in self._read:
            self._read[dataset] = as_plan(read_pipeline(dataset))
        return self._read[dataset]

    def _other_stages(self) -> list[PlanStage]:
        return [self._stage(dataset) for dataset in self._datasets() if unwrap(dataset) not in self._own]

    def _readers(self, stages: list[PlanStage]) -> list[PlanStage]:
        nodes = {stage.node for stage in stages}
        return [later for later in self._other_stages() if any(earlier.node in nodes for earlier in later.walk())]


def _skips_errors(end: TfStage) -> bool:
    return any(stage.kind == "ignore_errors" for stage in end.walk())


def _is_alike(own: TfStage, other: TfStage, *, in_full: bool) -> bool:
    """Return whether the other stage has no effect that this one lacks, and if `in_full` the same ops and shapes."""
    if own.kind != other.kind or own.effects | other.effects != own.effects:
        return False
    if not in_full or not own.functions:
        return True
    same_ops = [function.op_types for function in own.functions] == [function.op_types for function in other.functions]
    return same_ops and _specs(own) == _specs(other)


def _specs(stage: TfStage) -> list[object]:
    return [each.dataset.element_spec for each in (stage, *stage.inputs)]
