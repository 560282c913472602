"""A plan: a pipeline as an immutable tree that rewrites edit. Its datasets are never read; copies of them are."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from dsource.pipeline.tfdata.functions import TracedFunction
from dsource.pipeline.tfdata.hooks import set_site
from dsource.pipeline.tfdata.rebuild import rebuild
from dsource.pipeline.tfdata.stage import Stage, read_pipeline


@dataclass(frozen=True, eq=False)
class Step(Stage):
    """A stage that keeps its `key` through every rewrite. A dataset that is used twice is one step."""

    inputs: tuple["Step", ...]
    key: object
    added: bool = False  # by a rewrite
    function_name: str | None = None  # of the user's function, also once a rewrite has wrapped it

    @property
    def traced(self) -> TracedFunction:
        """The function of a step that is known to have one."""
        assert self.function is not None
        return self.function

    def steps(self) -> list["Step"]:
        """This step and all that feed it, each once, in the order that data flows."""
        return list(dict.fromkeys([*(step for feeder in self.inputs for step in feeder.steps()), self]))

    def chain(self) -> Iterator["Step"]:
        """This step, its input, and so on, up to a source or a join."""
        yield self
        if len(self.inputs) == 1:
            yield from self.inputs[0].chain()

    def on(self, *inputs: "Step", **changes: Any) -> "Step":
        """The same step on other inputs, or with other arguments."""
        inputs = inputs or self.inputs
        dataset = rebuild(self, [step.dataset for step in inputs], **changes)
        if changes or inputs[0].dataset.element_spec != self.inputs[0].dataset.element_spec:
            step = _step(read_pipeline(dataset), inputs, key=self.key, added=self.added)
            return dataclasses.replace(step, function_name=self.function_name)
        return dataclasses.replace(self, dataset=dataset, inputs=inputs)

    def then(self, add: Callable[[tf.data.Dataset], tf.data.Dataset], *, like: "Step | None" = None) -> "Step":
        """A new step after this one, which may be typed in place of `like`. `add` must make exactly one stage."""
        dataset = add(self.dataset)
        set_site(dataset, like.site if like else None)
        step = _step(read_pipeline(dataset), [self], key=like.key if like else object(), added=like is None)
        return dataclasses.replace(step, function_name=like.function_name if like else None)

    def through(self, steps: Sequence["Step"]) -> "Step":
        """This step followed by `steps`, which are taken from elsewhere."""
        return steps[0].on(self).through(steps[1:]) if steps else self

    def replacing(self, old: "Step", new: "Step") -> "Step":
        done = {old: new}
        for step in self.steps():
            if step not in done and any(feeder in done for feeder in step.inputs):
                done[step] = step.on(*(done.get(feeder, feeder) for feeder in step.inputs))
        return done[self]

    def find(self, key: object) -> "Step":
        return next(step for step in self.steps() if step.key is key)

    def readers(self, step: "Step") -> list["Step"]:
        """The steps that read `step`, once for each use."""
        return [reader for reader in self.steps() for feeder in reader.inputs if feeder is step]

    def after(self, step: "Step") -> list["Step"]:
        """The steps downstream of `step`, in the order that data flows."""
        return [later for later in self.steps() if later is not step and step in later.steps()]


def as_plan(dataset: tf.data.Dataset) -> Step:
    steps: dict[int, Step] = {}
    root = read_pipeline(dataset)
    for stage in root.walk():
        if id(stage.dataset) not in steps:
            steps[id(stage.dataset)] = _step(stage, [steps[id(feeder.dataset)] for feeder in stage.inputs], key=stage)
    return steps[id(root.dataset)]


def _step(stage: Stage, inputs: Sequence[Step], *, key: object, added: bool = False) -> Step:
    fields = {field.name: getattr(stage, field.name) for field in dataclasses.fields(Stage)}
    fields["inputs"] = tuple(inputs)
    name = stage.function.name if stage.function else None
    return Step(**fields, key=key, added=added, function_name=name)
