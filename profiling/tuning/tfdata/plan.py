"""A plan: a pipeline as an immutable graph that rewrites edit, and where in it they may."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import tensorflow as tf

from dsource.pipeline.kinds import Yields
from dsource.pipeline.randomness import holds_a_draw, remembers_reads
from dsource.pipeline.tfdata.functions import TracedFunction
from dsource.pipeline.tfdata.hooks import set_site
from dsource.pipeline.tfdata.rebuild import can_rebuild, rebuild, restarted
from dsource.pipeline.tfdata.stage import TfStage, read_pipeline, stated_length
from dsource.usercode import library_of


@dataclass(frozen=True, eq=False, kw_only=True)
class PlanStage(TfStage):
    """A stage that keeps its `key` through every rewrite. The last stage stands for the whole plan.

    A dataset that is used twice is one stage. Its `dataset` names the user's own files, so only copies are read.
    """

    key: object
    added: bool = False  # by a rewrite
    typed_name: str | None = None  # of the user's function, also once a rewrite has wrapped it

    @property
    def function_name(self) -> str | None:
        return self.typed_name

    @property
    def traced(self) -> TracedFunction:
        """The function of a stage that is known to have one."""
        assert self.function is not None
        return self.function

    def stages(self) -> list["PlanStage"]:
        """Return this stage and all that feed it, each once, in the order that data flows."""
        return list(dict.fromkeys(self.walk()))

    def chain(self) -> Iterator["PlanStage"]:
        """Yield this stage, its input, and so on, up to a source or a join."""
        yield self
        if len(self.inputs) == 1:
            yield from self.inputs[0].chain()

    def readers(self, stage: "PlanStage") -> list["PlanStage"]:
        """Return the stages that read `stage`, once for each use."""
        return [reader for reader in self.stages() for feeder in reader.inputs if feeder is stage]

    def after(self, stage: "PlanStage") -> list["PlanStage"]:
        """Return the stages downstream of `stage` on every path, in the order that data flows."""
        return [later for later in self.stages() if later is not stage and stage in later.walk()]

    # Making new plans.

    def on(self, *inputs: "PlanStage", **changes: object) -> "PlanStage":
        """Return the same stage on other inputs, or with other arguments."""
        inputs = inputs or self.inputs
        dataset = rebuild(self, [feeder.dataset for feeder in inputs], **changes)
        if changes or inputs[0].dataset.element_spec != self.inputs[0].dataset.element_spec:
            return _planned(read_pipeline(dataset), inputs, self.key, self.function_name, added=self.added)
        return dataclasses.replace(self, dataset=dataset, inputs=inputs, stated_length=stated_length(dataset))

    def then(self, add: Callable[[tf.data.Dataset], tf.data.Dataset], like: "PlanStage | None" = None) -> "PlanStage":
        """Return the one stage that `add` makes after this one. It may be typed in place of `like`."""
        dataset = add(self.dataset)
        set_site(dataset, like.site if like else None)
        if like:
            return _planned(read_pipeline(dataset), [self], like.key, like.function_name)
        return _planned(read_pipeline(dataset), [self], object(), None, added=True)

    def through(self, stages: Sequence["PlanStage"]) -> "PlanStage":
        """Return this stage followed by `stages`, which are taken from elsewhere."""
        return functools.reduce(lambda last, stage: stage.on(last), stages, self)

    def replacing(self, old: "PlanStage", new: "PlanStage") -> "PlanStage":
        done = {old: new}
        for stage in self.after(old):
            done[stage] = stage.on(*(done.get(feeder, feeder) for feeder in stage.inputs))
        return done[self]

    # What may be done without changing the data, and whether the user could type it.

    @functools.cached_property
    def why_sealed(self) -> str | None:
        """Why this stage, and so all before it, must be shared with the original. None if it need not be."""
        if holds_a_draw(self) and not self.added:
            return "a copy of it would settle on another random outcome, and so change any split made from it"
        if self.kind == "snapshot":
            return "tf.data would no longer find the files that it has written"
        if self.is_finished:
            return "its files are complete, and only they are read"
        if not can_rebuild(self):
            return "dsource cannot rebuild it"
        return None

    def can_replace(self, stage: "PlanStage") -> bool:
        later = self.after(stage)
        is_shared = any(len(self.readers(each)) > 1 for each in (stage, *later))
        return not is_shared and not any(each.why_sealed for each in later)

    def can_follow(self, stage: "PlanStage") -> bool:
        """Return whether a new stage can be typed after `stage`."""
        ends_call = stage.site is None or all(reader.site != stage.site for reader in self.readers(stage))
        return ends_call and self.can_replace(stage)

    def can_edit(self, stage: "PlanStage") -> bool:
        """Return whether `stage` is a call that the user wrote, and can be changed or moved."""
        return is_typed_by_user(stage) and not stage.why_sealed and self.can_replace(stage)

    def can_run_ahead(self, stage: "PlanStage") -> bool:
        """Return whether reading `stage` earlier leaves alone all that depends on variables which the plan writes."""
        for writer in self.stages():
            if not writer.effects.writes_variables:
                continue
            sharing = {other for other in self.stages() if _resources(other) & _resources(writer)}
            # Draws that are made and then thrown away would move a seed variable on for the next epoch.
            is_cut_short = any(map(stops_reading, self.after(stage if writer.effects.draws_from_seed else writer)))
            if (len(sharing) > 1 or is_cut_short) and not sharing.isdisjoint(stage.walk()):
                return False
        return True

    def skips_errors_after(self, stage: "PlanStage") -> bool:
        return any(later.kind == "ignore_errors" for later in self.after(stage))

    def errors_cost_others(self, stage: "PlanStage") -> bool:
        """Return whether skipping an element that failed in `stage` affects others, such as the rest of its batch."""
        for later in self.after(stage):
            if later.kind == "ignore_errors":
                break
            if not (later.traits.is_one_for_one or later.traits.only_forwards or later.kind == "filter"):
                return self.skips_errors_after(stage)
        return False


def as_plan(root: TfStage) -> PlanStage:
    planned: dict[tf.data.Dataset, PlanStage] = {}
    for stage in root.walk():
        if stage.dataset not in planned:
            inputs = [planned[feeder.dataset] for feeder in stage.inputs]
            planned[stage.dataset] = _planned(stage, inputs, stage, stage.function_name)
    return planned[root.dataset]


def deliverable(plan: PlanStage) -> tf.data.Dataset:
    """Return the plan for the user: with their file names, empty caches, and seeded shuffles at their first epoch."""
    made: dict[PlanStage, tf.data.Dataset] = {}
    for stage in plan.stages():
        if stage.kind == "random" and remembers_reads(stage):
            made[stage] = restarted(stage)
        elif stage.why_sealed:
            made[stage] = stage.dataset
        else:
            made[stage] = rebuild(stage, [made[feeder] for feeder in stage.inputs])
    return made[plan]


def is_typed_by_user(stage: TfStage) -> bool:
    if stage.site:
        return stage.site.library == "tensorflow" and stage.site.called == stage.kind
    # It was built before dsource could watch. Calls such as from_generator build their stages from local functions.
    function = stage.function and stage.function.python
    while isinstance(function, functools.partial):
        function = function.func
    code = getattr(function, "__code__", None)
    return not (code and "<locals>" in code.co_qualname and library_of(code.co_filename) == "tensorflow")


def stops_reading(stage: TfStage) -> bool:
    return stage.traits.yields in (Yields.FIRST, Yields.UNTIL)


def commutes_with_maps(stage: PlanStage) -> bool:
    """Return whether a map may move across it. A shuffle's order depends only on its seed and its input's length."""
    return stage.traits.only_forwards and not stage.traits.stores and not stage.why_sealed


def _resources(stage: TfStage) -> set[int]:
    """Return the identities of the variables and tables that its functions use."""
    return {id(handle) for function in stage.functions for handle in function.captured(tf.resource)}


def _planned(
    stage: TfStage, inputs: Sequence[PlanStage], key: object, function_name: str | None, *, added: bool = False
) -> PlanStage:
    fields = {field.name: getattr(stage, field.name) for field in dataclasses.fields(TfStage)}
    fields["inputs"] = tuple(inputs)
    return PlanStage(**fields, key=key, added=added, typed_name=function_name)
