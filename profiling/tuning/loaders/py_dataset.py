"""The workers of a Keras PyDataset, which are threads or processes."""

import contextlib
import copy
import dis
import functools
import inspect
from collections.abc import Iterator

from dsource.machine import usable_cores
from dsource.nest import Data, Element
from dsource.pipeline.construction import Caller, real_name
from dsource.pipeline.python.py_dataset import PyDatasetLoader
from dsource.profiling.tuning.changes import edit_line, keywords
from dsource.profiling.tuning.loaders.knobs import IN_PROCESSES, Knobs, Ladder, Step, Values, call_of, counts_above
from dsource.profiling.tuning.safety import cures
from dsource.profiling.tuning.safety.draws import Contention
from dsource.profiling.tuning.safety.hazard import Hazard
from dsource.profiling.tuning.safety.inspection import Code
from dsource.profiling.tuning.safety.moments import Moment
from dsource.profiling.tuning.source.operations import Anchor, Call, CallBase, Operation, SetArguments, SetAttributes
from dsource.usercode import definition_of

_WAITING_WORKERS = (8, 32)


class PyDatasetKnobs(Knobs):
    loader: PyDatasetLoader

    @staticmethod
    def roots_of(data: Data) -> tuple[object, ...]:
        return (data,)

    def code(self) -> Code:
        data, last = self.data, max(0, (self.loader.original.num_batches or 2) - 1)
        if self.loader.is_flow:
            # It counts its batches, and only a seeded one draws by that count.
            harmless = frozenset({"index_array", "total_batches_seen"} if data.seed is None else ())
            data = self._without_hooks
            return Code((data,), lambda part: self.reader.run(lambda: data[part * last]), harmless=harmless)
        return Code((data,), lambda part: self.reader.run(lambda: data[part * last]))

    def ladders(self, chosen: Values) -> Iterator[Ladder]:
        if chosen:
            return
        counts = counts_above(self.data.workers, _WAITING_WORKERS)
        yield ("workers", "as they are"), (self._step({"workers": count}) for count in counts)
        if not self.data.use_multiprocessing and usable_cores() > 1:
            yield ("workers", "processes"), iter([self._step({"workers": usable_cores(), "use_multiprocessing": True})])

    def build(self, values: Values) -> Element:
        return _with_attributes(self.data, values)

    def to_read(self, values: Values, *, in_fixed_order: bool) -> Element:
        return _with_attributes(self._without_hooks, values)

    def hazard(self, values: Values) -> Hazard | None:
        inspection = self.inspection
        if not values.get("use_multiprocessing", self.data.use_multiprocessing):
            hazard = inspection.on_threads()
        else:
            hazard = inspection.in_processes() or self._of_copied_generators()
        if self.settings.steps_per_epoch or self.loader.original.num_batches is None:  # Its queue outlives an epoch.
            return hazard or inspection.while_changed(Moment.BETWEEN_EPOCHS)
        return hazard

    def _of_copied_generators(self) -> Hazard | None:
        for shared in self.inspection.findings.drawn:
            reason = f"The processes would repeat random draws, as each starts with a copy of `{shared.path}`."
            return Hazard(reason, self.inspection.line_of(shared), *cures.generator_for_each_example())
        return None

    def calls_through(self, running: Contention) -> contextlib.AbstractContextManager[object]:
        return running.around(type(self.data), "__getitem__", lambda _, index: int(index))

    def present(self) -> set[tuple[str, object]]:
        return {(name, getattr(self.data, name)) for name in ("workers", "use_multiprocessing", "max_queue_size")}

    @property
    def _without_hooks(self) -> Element:
        """A copy whose epochs all have one order. The hooks would reshuffle arrays that it shares with the user's."""
        data = copy.copy(self._flow if self.loader.is_flow else self.data)
        data.on_epoch_begin = data.on_epoch_end = _do_nothing
        return data

    @functools.cached_property
    def _flow(self) -> Element:
        flow = self.loader.copy().original
        self.reader.run(lambda: flow[0])  # It draws its order when it is first read.
        return flow

    def _step(self, values: dict[str, int]) -> Step:
        count = values["workers"]
        if 2 * count > self.data.max_queue_size:
            values["max_queue_size"] = 2 * count
        title, caveat = f"Load batches on {count} threads", None
        if values.get("use_multiprocessing", self.data.use_multiprocessing):
            title, caveat = f"Load batches in {count} processes", IN_PROCESSES.format(code="__getitem__")
        return Step(plan=values, title=title, operations=(self._edit(values),), caveat=caveat, could_race=True)

    def _edit(self, values: Values) -> Operation:
        """Return the edit where the object is made if its class passes the settings on, and else in its class."""
        kind, callers = type(self.data), self.callers_of(self.data)
        outer = next((each for each in callers if not self._is_own_init(each)), None)
        if outer and (outer.callee or _sets_attributes(outer, values)):
            words = self.words(outer, "On what this returns, set:", values)
            return SetAttributes(call=call_of(outer), words=words, values=values)
        present = {name: getattr(self.data, name) for name in values}
        parameters = inspect.signature(kind).parameters
        takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
        if outer and (takes_any or values.keys() <= parameters.keys()):
            words = self.words(outer, f"Pass to {kind.__name__}:", values)
            positional = tuple(name for name, each in parameters.items() if each.kind is each.POSITIONAL_OR_KEYWORD)
            return SetArguments(call=call_of(outer), words=words, values=values, positional=positional, present=present)
        instruction = f"Have {kind.__name__} pass to PyDataset's constructor, super().__init__(...):"
        line = definition_of(kind.__init__)
        if callers or line is None:
            inner = next(iter(callers), None)
            words = self.words(inner, instruction, values)
            return SetArguments(call=call_of(inner), words=words, values=values, present=present)
        words = edit_line(*line, instruction, keywords(values))
        call = Call(real_name(line.file), line.number, "__init__")
        return CallBase(call=call, words=words, values=values, suits_any_pipeline=True)

    def others(self, call: Anchor) -> list[object]:
        if self.callers_of(self.data):
            return super().others(call)
        # Its class never calls PyDataset's constructor, so its objects are known only from being read.
        read = {id(root): root for reach in self.surroundings.watch.before for root in reach.roots}
        return [each for each in read.values() if isinstance(each, type(self.data)) and each is not self.data]

    def unseen_others(self, call: Anchor) -> str | None:
        if self.callers_of(self.data) or not isinstance(call, Call):
            return None
        project = self.surroundings.project
        constructor = project.place_of(call).function
        uses = project.uses(constructor) if constructor else []
        if len(uses) > 1 + len(self.others(call)):
            places = " and ".join(map(str, uses))
            return f"`{type(self.data).__name__}` is used at {places}, and the script did not read all of those."
        return None

    def _is_own_init(self, caller: Caller) -> bool:
        return caller.frame.f_code.co_name == "__init__" and caller.frame.f_locals.get("self") is self.data


def _sets_attributes(caller: Caller, values: Values) -> bool:
    """Return whether the caller assigns to such an attribute, which would undo an argument."""
    steps = dis.get_instructions(caller.frame.f_code)
    return any(step.opname == "STORE_ATTR" and step.argval in values for step in steps)


def _with_attributes(data: Data, values: Values) -> Element:
    twin = copy.copy(data)
    for name, value in values.items():
        setattr(twin, name, value)
    return twin


def _do_nothing() -> None:
    """Stand in for a hook. Unlike a lambda, it can be sent to a process."""
