"""What a proposal could change that the graphs do not show: through Python code, variables, tables and files."""

from collections.abc import Iterator, Sequence

from dsource.profiling.tuning.reader import Reader
from dsource.profiling.tuning.safety.hazard import Hazard
from dsource.profiling.tuning.safety.inspection import Code, Inspection
from dsource.profiling.tuning.safety.moments import Moment
from dsource.profiling.tuning.safety.surroundings import Surroundings
from dsource.profiling.tuning.settings import Settings
from dsource.profiling.tuning.tfdata.callbacks import roots_of
from dsource.profiling.tuning.tfdata.copies import PlanCopier
from dsource.profiling.tuning.tfdata.plan import PlanStage, stops_reading
from dsource.profiling.tuning.tfdata.proposal import Proposal

_FEW_ELEMENTS = (2, 5)


class Hazards:
    def __init__(self, reader: Reader, copy: PlanCopier, settings: Settings, surroundings: Surroundings) -> None:
        self._reader, self._copy, self._settings, self._surroundings = reader, copy, settings, surroundings
        self._inspections: dict[frozenset[object], Inspection] = {}

    def of(self, plan: PlanStage, proposal: Proposal) -> Hazard | None:
        return next(filter(None, self._all(plan, proposal)), None)

    def on_threads(self, stages: Sequence[PlanStage]) -> Hazard | None:
        in_python = [stage for stage in stages if stage.effects.runs_python]
        return next(filter(None, (self._inspection([stage]).on_threads() for stage in in_python)), None)

    def when_cached(self, cached: PlanStage) -> Hazard | None:
        if not any(map(_reads_from_outside, cached.walk(inner=True))):
            return None
        inspection = self._inspection(cached.stages())
        hazard = inspection.while_changed(Moment.AFTER) or inspection.while_rewritten(Moment.AFTER)
        runs_python = any(stage.effects.runs_python for stage in cached.stages())
        return hazard or (inspection.in_another_order() if runs_python else None)

    def _all(self, plan: PlanStage, proposal: Proposal) -> Iterator[Hazard | None]:
        yield self.on_threads(proposal.parallel)
        if proposal.skipped:
            inspection = self._inspection(proposal.skipped)
            yield inspection.in_another_order() or inspection.with_other_draws()
        if proposal.replayed:
            yield self.when_cached(proposal.replayed)
        if not any(map(_reads_from_outside, plan.walk(inner=True))):
            return
        if "reorder" in proposal.needs and any(stage.effects.runs_python for stage in plan.stages()):
            yield self._inspection(plan.stages()).in_another_order()
        if proposal.reads_ahead:
            yield from self._when_read_ahead(plan)

    def _when_read_ahead(self, plan: PlanStage) -> Iterator[Hazard | None]:
        inspection = self._inspection(plan.stages())
        spans_epochs = bool(self._settings.steps_per_epoch) or any(stage.kind == "repeat" for stage in plan.stages())
        moment = Moment.BETWEEN_EPOCHS if spans_epochs else Moment.ANY_STEP
        yield inspection.while_changed(moment) or inspection.while_rewritten(moment)
        in_python = [stage for stage in plan.stages() if stage.effects.runs_python]
        calls = {stage.site or stage.key for stage in in_python}  # `from_generator` builds several stages.
        wastes_calls = any(stops_reading(later) for stage in in_python for later in plan.after(stage))
        if wastes_calls or len(calls) > 1:
            yield inspection.in_another_order() or inspection.with_other_draws()
        elif in_python:
            yield inspection.beside_the_script(moment)

    def _inspection(self, stages: Sequence[PlanStage]) -> Inspection:
        """Return the inspection of these stages, of which the last reads the others."""
        key = frozenset(stage.key for stage in stages if _reads_from_outside(stage) or stage.inner)
        if key not in self._inspections:
            last = next((stage for stage in reversed(stages) if stage.key in key), stages[-1])
            ends = [stage for stage in stages if stage.key in key and stage not in last.walk()]

            def read(part: int) -> None:
                for end in (*ends, last):
                    self._reader.sample(self._copy.unshuffled(end), _FEW_ELEMENTS[part])

            self._inspections[key] = Inspection(Code(roots_of(stages), read), self._surroundings)
        return self._inspections[key]


def _reads_from_outside(stage: PlanStage) -> bool:
    is_reader = stage.traits.is_source and stage.traits.may_wait
    return is_reader or stage.effects.reads_files or bool(roots_of([stage]))
