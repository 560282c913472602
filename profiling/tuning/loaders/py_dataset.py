"""The workers of a Keras PyDataset, which are threads or processes."""

import copy
import dis
import functools
import inspect
from collections.abc import Iterator

from dsource.machine import usable_cores
from dsource.nest import Element
from dsource.pipeline.construction import Caller, real_name
from dsource.profiling.tuning.changes import THREAD_SAFETY, edit_line, keywords
from dsource.profiling.tuning.loaders.knobs import IN_PROCESSES, Knobs, Step, Values, call_of, counts_above
from dsource.profiling.tuning.loaders.sharing import open_handle
from dsource.profiling.tuning.observations import Observation
from dsource.profiling.tuning.source.operations import Call, CallBase, Operation, SetArguments, SetAttributes
from dsource.usercode import definition_of

_WAITING_WORKERS = (8, 32)


class PyDatasetKnobs(Knobs):
    def ladders(self, chosen: Values) -> Iterator[list[Step]]:
        data = self.data
        yield [self._step({"workers": count}) for count in counts_above(data.workers, _WAITING_WORKERS)]
        if not data.use_multiprocessing and not chosen and usable_cores() > 1:
            yield [self._step({"workers": usable_cores(), "use_multiprocessing": True})]

    def build(self, values: Values) -> Element:
        return _with_attributes(self.data, values)

    def to_read(self, values: Values, *, in_fixed_order: bool) -> Element:
        return _with_attributes(self._without_hooks, values)

    def hazard(self, values: Values, original: Observation) -> str | None:
        if not values.get("use_multiprocessing", self.data.use_multiprocessing):
            return self.race_in(self._without_hooks) if self.data.workers <= 1 else None
        if original.random:
            return "would repeat random draws, as each process starts with a copy of the same generator"
        handle = open_handle([self.data])
        return handle and f"would have the processes share the open file `{handle}`"

    @functools.cached_property
    def _without_hooks(self) -> Element:
        """A copy whose epochs all have one order. The hooks would reshuffle arrays that it shares with the user's."""
        data = copy.copy(self.loader.copy().original)
        self.reader.run(lambda: data[0])  # A flow of ImageDataGenerator draws its order when it is first read.
        data.on_epoch_begin = data.on_epoch_end = _do_nothing
        return data

    def _step(self, values: dict[str, int]) -> Step:
        count = values["workers"]
        if 2 * count > self.data.max_queue_size:
            values["max_queue_size"] = 2 * count
        title, caveat = f"Load batches on {count} threads", THREAD_SAFETY.format(code="__getitem__")
        if values.get("use_multiprocessing", self.data.use_multiprocessing):
            title, caveat = f"Load batches in {count} processes", IN_PROCESSES.format(code="__getitem__")
        return Step(rewrite="workers", title=title, values=values, operations=(self._edit(values),), caveat=caveat)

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
        # Such a class's other objects are not on record.
        return CallBase(call=call, words=words, values=values, needs_one_use=True)

    def _is_own_init(self, caller: Caller) -> bool:
        return caller.frame.f_code.co_name == "__init__" and caller.frame.f_locals.get("self") is self.data


def _sets_attributes(caller: Caller, values: Values) -> bool:
    """Return whether the caller assigns to such an attribute, which would undo an argument."""
    steps = dis.get_instructions(caller.frame.f_code)
    return any(step.opname == "STORE_ATTR" and step.argval in values for step in steps)


def _with_attributes(data: Element, values: Values) -> Element:
    twin = copy.copy(data)
    for name, value in values.items():
        setattr(twin, name, value)
    return twin


def _do_nothing() -> None:
    """Stand in for a hook. Unlike a lambda, it can be sent to a process."""
