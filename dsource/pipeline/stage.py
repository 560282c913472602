"""The graph of stages that every frontend reads its loaders into."""

import dataclasses
import functools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol, Self

from dsource.cells import on_line
from dsource.explain import quote_line
from dsource.pipeline.kinds import KINDS, UNKNOWN, Traits, Yields
from dsource.pipeline.sites import CallSite


@dataclass(frozen=True)
class Effects:
    """What the functions of a stage do besides computing a result from their argument."""

    runs_python: bool = False  # which cannot be seen into
    draws_with_state: bool = False  # from a random generator that keeps its own state
    draws_in_sequence: bool = False  # that generator is seeded, so the order of the calls decides who gets which draw
    restarts_draws: bool = False  # and each pass over the data starts it anew
    draws_from_seed: bool = False  # by stateless operations, which are as fresh as the seed that they are given
    permutes: bool = False  # it puts the rows of a value in a random order
    shuffles_inside: bool = False  # it builds a pipeline that shuffles
    reads_variables: bool = False
    writes_variables: bool = False
    has_side_effects: bool = False  # it writes variables or files, prints, or reads the clock
    reads_files: bool = False
    hides_stages: bool = False  # it uses a pipeline that is not in the graph

    @property
    def draws(self) -> bool:
        """Whether each call gets fresh random numbers. Keras' layers get them by advancing a seed variable."""
        return self.draws_with_state or (self.draws_from_seed and self.writes_variables)

    @property
    def uses_state(self) -> bool:
        """Whether a call depends on, or changes, something that differs between calls. Files and tables do not."""
        return self.runs_python or self.draws_with_state or self.reads_variables or self.has_side_effects

    def __or__(self, other: "Effects") -> "Effects":
        return Effects(*map(max, dataclasses.astuple(self), dataclasses.astuple(other)))


class Function(Protocol):
    """The user's code in a stage."""

    @property
    def name(self) -> str: ...

    @property
    def effects(self) -> Effects: ...


@dataclass(frozen=True, eq=False, kw_only=True)
class Stage:
    """One node of a pipeline. A call such as `from_generator` builds several, which share a `site`."""

    kind: str  # a key of KINDS, or else the library's own name for it
    dataset: Any  # the library's object for the pipeline up to here; read only a copy of it
    inputs: tuple[Self, ...] = ()
    inner: Self | None = None  # the pipeline that its function builds for each element
    functions: tuple[Function, ...] = ()  # the main one first
    arguments: Mapping[str, Any] = field(default_factory=dict)  # numbers, flags and text, by their public names
    stated_length: float | None = None  # by the library; infinite if endless
    is_seeded: bool = False  # for a random kind, by its own seed or a global one
    is_finished: bool = False  # for a store: its files are complete, so it only reads them
    site: CallSite | None = None

    @property
    def traits(self) -> Traits:
        return KINDS.get(self.kind, UNKNOWN)

    @property
    def function(self) -> Function | None:
        return next(iter(self.functions), None)

    @functools.cached_property
    def effects(self) -> Effects:
        return functools.reduce(Effects.__or__, (function.effects for function in self.functions), Effects())

    @property
    def feeders(self) -> tuple[Self, ...]:
        """Its inputs and its inner pipeline."""
        if self.inner is None:
            return self.inputs
        return (*self.inputs, self.inner)

    @property
    def data_inputs(self) -> tuple[Self, ...]:
        """Its inputs, without one that only chooses among the others."""
        if self.traits.yields is Yields.MIXTURE:
            return self.inputs[1:]
        return self.inputs

    def walk(self, *, inner: bool = False) -> Iterator[Self]:
        """Yield this stage and all that feed it, in the order that data flows."""
        for feeder in self.feeders:
            if inner or feeder is not self.inner:
                yield from feeder.walk(inner=inner)
        yield self

    def data_stages(self, *kinds: str) -> Iterator[Self]:
        """Yield the outer stages that carry data, in the order that it flows; only these kinds, if any are given."""
        for feeder in self.data_inputs:
            yield from feeder.data_stages(*kinds)
        if not kinds or self.kind in kinds:
            yield self

    def trunk(self) -> list[Self]:
        """Return one chain from a source to this stage. At a join it follows the first branch that is no counter."""
        if not self.data_inputs:
            return [self]
        for feeder in self.data_inputs:
            if next(feeder.data_stages()).kind not in ("range", "random"):
                return [*feeder.trunk(), self]
        return [*self.data_inputs[0].trunk(), self]

    def path_to(self, target: Self) -> list[Self]:
        """Return the stages from this one up to `target`, both included. It is empty if that does not feed this one."""
        if self is target:
            return [self]
        for feeder in self.feeders:
            if path := feeder.path_to(target):
                return [self, *path]
        return []

    def downstream(self, stage: Self) -> list[Self]:
        """Return the stages after `stage`, from the one that reads it to this one."""
        return self.path_to(stage)[-2::-1]

    @property
    def called(self) -> str:
        """The name of the user's call that built it."""
        if self.site and self.site.called.isidentifier():
            return self.site.called
        return self.kind

    @property
    def function_name(self) -> str | None:
        """The name of the user's function in it, if that has one."""
        if self.function and self.function.name != "<lambda>":
            return self.function.name
        return None

    @property
    def label(self) -> str:
        """The call as the user would recognize it, such as `map(decode)`."""
        if self.function_name and self.called == self.kind and not self.traits.stores:
            return f"{self.called}({self.function_name})"
        return self.called

    def located(self, quote: str = "") -> str:
        """Return the label, between any quotes, and the user's line if that is known."""
        if self.site is None or not self.site.is_users:
            return f"{quote}{self.label}{quote}"
        return f"{quote}{self.label}{quote} {on_line(self.site.file, self.site.line)}"

    def quoted_line(self) -> str:
        """Return the line that built it, to end a message with. It is empty if the line is unknown."""
        if self.site is None or not self.site.is_users:
            return ""
        return "\n" + quote_line(self.site.file, self.site.line)
