"""Grain's reading threads, their buffer, and its worker processes."""

import contextlib
import itertools
from collections.abc import Iterator

from dsource.elements import is_a
from dsource.machine import usable_cores
from dsource.nest import Data, Element
from dsource.pipeline.construction import Caller
from dsource.pipeline.grain.loader import GrainLoader
from dsource.pipeline.lengths import finite_length
from dsource.pipeline.python.stage import PythonStage
from dsource.profiling.tuning.changes import keywords
from dsource.profiling.tuning.loaders.knobs import IN_PROCESSES, Knobs, Ladder, Step, Values, call_of
from dsource.profiling.tuning.safety import cures
from dsource.profiling.tuning.safety.draws import Contention
from dsource.profiling.tuning.safety.hazard import Hazard
from dsource.profiling.tuning.safety.inspection import Code
from dsource.profiling.tuning.safety.moments import Moment
from dsource.profiling.tuning.source.operations import Insert, Operation, SetArguments, SetOptions

_READ_OPTIONS = ("num_threads", "prefetch_buffer_size")
_THREADS = (16, 32, 64, 128)  # Grain's default, and more for work that waits
_USUAL_BUFFER = 500
# A spawned worker takes seconds to import the script, and starts anew in each epoch.
_LEAST_EPOCH_FOR_PROCESSES = 8.0


class GrainKnobs(Knobs):
    loader: GrainLoader

    @staticmethod
    def roots_of(data: Data) -> tuple[object, ...]:
        """Grain's own objects are made for threads, so these are the sources and functions that they hold."""
        roots, pending = [], [data]
        for node in pending:
            for value in vars(node).values():
                parts = value if isinstance(value, list | tuple) and any(map(_is_node, value[:1])) else [value]
                pending += filter(_is_node, parts)
                roots += [part for part in parts if not _is_grains(part) and (callable(part) or _is_source(node, part))]
        return tuple(roots)

    def code(self) -> Code:
        def read(part: int) -> None:
            reader = _reader_of(self.loader)
            serial = self.build(dict.fromkeys(_READ_OPTIONS, 0)) if reader else self.data
            self.reader.sample(self.open(serial).copy(), 1 + part)

        return Code(self.roots_of(self.data), read)

    def ladders(self, chosen: Values) -> Iterator[Ladder]:
        reader = _reader_of(self.loader)
        if reader is None or (self._processes and not self.loader.is_data_loader):
            self.note("Grain is tuned only where it has one to_iter_dataset, and no mp_prefetch yet.")
            return
        present = self.loader.read_options(reader)
        if not chosen:
            counts = [count for count in _THREADS if count > reader.threads]
            yield ("threads", "more"), (self._threads(reader, count) for count in counts)
        if not chosen and reader.threads > 1:
            step = self._reading(
                reader, "Read without threads, which slow data in memory", dict.fromkeys(_READ_OPTIONS, 0)
            )
            yield ("threads", "none"), iter([step])
        if not chosen and 0 < present["prefetch_buffer_size"] < _USUAL_BUFFER:
            step = self._reading(
                reader, f"Read {_USUAL_BUFFER} elements ahead", {"prefetch_buffer_size": _USUAL_BUFFER}
            )
            yield ("prefetch", "elements"), iter([step])
        if self._processes < usable_cores() > 1 and "worker_count" not in chosen:
            yield ("workers", None), self._processes_if_worth_it(reader, chosen)
        if self._processes and "worker_buffer_size" not in chosen:
            size = self.data.multiprocessing_options.per_worker_buffer_size
            values = {"worker_buffer_size": 4 * size}
            operation = self._on_data_loader(reader, values, {"worker_buffer_size": size})
            title = f"Let each worker read {4 * size} batches ahead"
            step = Step(plan={**chosen, **values}, title=title, operations=(operation,), overlaps_step=True)
            yield ("prefetch", "batches"), iter([step])

    def build(self, values: Values) -> Element:
        import grain

        data, loader = self.data, self.loader
        reading = {name: values[name] for name in _READ_OPTIONS if name in values}
        rest = {name: value for name, value in values.items() if name not in reading}
        reader = _reader_of(loader)
        if reading and reader:
            data = loader.with_read_options(reader, **reading)
        if not rest:
            return data
        changed = self.open(data)
        assert isinstance(changed, GrainLoader)
        if changed.is_data_loader:
            return changed.with_arguments(**rest)
        options = grain.MultiprocessingOptions(num_workers=rest.get("worker_count", 0))
        return changed.with_node(_last_before_batching(changed), lambda node: node.mp_prefetch(options))

    def hazard(self, values: Values) -> Hazard | None:
        inspection = self.inspection
        if "worker_count" in values:
            for shared in inspection.findings.drawn:
                reason = f"Each process could repeat the draws from `{shared.path}`, which is not Grain's own."
                return Hazard(reason, inspection.line_of(shared), *cures.grains_generator())
            hazard = inspection.in_processes()
        elif values.get("num_threads", 0) > 1:
            hazard = inspection.on_threads()
        else:
            hazard = inspection.while_changed(Moment.ANY_STEP) or inspection.with_other_draws()
        spans_epochs = finite_length(self.loader.root) is None
        return hazard or (inspection.while_changed(Moment.BETWEEN_EPOCHS) if spans_epochs else None)

    def calls_through(self, running: Contention) -> contextlib.AbstractContextManager[object]:
        reader = _reader_of(self.loader)
        if reader is None or reader.arguments.get("is_implicit"):
            indexed = self.data if reader else None
        else:
            indexed = reader.dataset.parents[0]
        if indexed is None:
            return contextlib.nullcontext()
        return running.around(type(indexed), "__getitem__", lambda _, index: index)

    def present(self) -> set[tuple[str, object]]:
        reader = _reader_of(self.loader)
        found: dict[str, object] = {**(self.loader.read_options(reader) if reader else {})}
        if self.loader.is_data_loader:
            options = self.data.multiprocessing_options
            found |= {"worker_count": options.num_workers, "worker_buffer_size": options.per_worker_buffer_size}
        return set(found.items())

    @property
    def product(self) -> object:
        reader = _reader_of(self.loader)
        return reader and reader.dataset

    def is_like_product(self, value: object) -> bool:
        return type(value) is type(self.product)

    @property
    def _processes(self) -> int:
        return max(stage.processes for stage in self.loader.root.walk())

    def _caller(self, stage: PythonStage) -> Caller | None:
        node = self.data if stage.arguments.get("is_implicit") else stage.dataset
        return next(iter(self.callers_of(node)), None)

    def _processes_if_worth_it(self, reader: PythonStage, chosen: Values) -> Iterator[Step]:
        """A spawned worker runs the script again, so that must guard its training, and the epoch must be long."""
        callers = self.callers_of(reader.dataset)
        script = callers[-1].frame.f_code if callers else None
        if script is None or (script.co_name == "<module>" and "__name__" not in script.co_names):
            return
        length = finite_length(self.loader.root) or 1000
        if self.time(0.2, None, chosen).ms * length / 1000 >= _LEAST_EPOCH_FOR_PROCESSES:
            yield self._in_processes(reader, chosen, usable_cores())

    def _threads(self, reader: PythonStage, count: int) -> Step:
        present = self.loader.read_options(reader)
        values = {"num_threads": max(count, present["num_threads"])}
        if present["prefetch_buffer_size"] < 2 * count:
            values["prefetch_buffer_size"] = max(_USUAL_BUFFER, 2 * count)
        return self._reading(reader, f"Read on {values['num_threads']} threads", values)

    def _reading(self, reader: PythonStage, title: str, values: Values) -> Step:
        caller, present = self._caller(reader), self.loader.read_options(reader)
        options = f"grain.ReadOptions({keywords(present | dict(values))})"
        operation: Operation
        if reader.arguments.get("is_implicit"):
            code = f".to_iter_dataset({options})"
            operation = Insert(call=call_of(caller), words=self.words(caller, "At the end, add:", code), code=code)
        else:
            operation = SetOptions(
                call=call_of(caller),
                words=self.words(caller, "Pass as read_options:", options),
                values=values,
                positional=_READ_OPTIONS,
                present=present,
                parameter="read_options",
                position=None if self.loader.is_data_loader else 0,
                constructor="grain.ReadOptions",
            )
        adds_threads = values.get("num_threads", 0) > 1
        return Step(
            plan=values, title=title, operations=(operation,), overlaps_step=not adds_threads, could_race=adds_threads
        )

    def _in_processes(self, reader: PythonStage, chosen: Values, count: int) -> Step:
        operation: Operation
        if self.loader.is_data_loader:
            operation = self._on_data_loader(reader, {"worker_count": count}, {"worker_count": self._processes})
        else:
            caller = self._caller(_last_before_batching(self.loader))
            code = f".mp_prefetch(grain.MultiprocessingOptions(num_workers={count}))"
            operation = Insert(
                call=call_of(caller), words=self.words(caller, "Directly after this, add:", code), code=code
            )
        kinds = {stage.kind for stage in self.loader.root.walk()}
        # Each worker filters, and in a DataLoader batches, its own part of the data.
        reorders = "filter" in kinds or (self.loader.is_data_loader and "batch" in kinds)
        return Step(
            plan={**chosen, "worker_count": count},
            title=f"Load in {count} worker processes",
            operations=(operation,),
            caveat=IN_PROCESSES.format(code="The pipeline's code"),
            needs=frozenset({"reorder"} if reorders else ()),
            could_race=True,
        )

    def _on_data_loader(self, reader: PythonStage, values: Values, present: Values) -> SetArguments:
        caller = self._caller(reader)
        words = self.words(caller, "Pass to Grain's loader:", values)
        return SetArguments(call=call_of(caller), words=words, values=values, present=present)


def _is_node(value: object) -> bool:
    return is_a(value, "grain", "MapDataset", "IterDataset")


def _is_grains(value: object) -> bool:
    owner = getattr(value, "__self__", value)
    module = getattr(owner, "__module__", None) or type(owner).__module__
    return module.startswith(("grain.", "array_record."))


def _is_source(node: object, part: object) -> bool:
    """Return whether the part is what the node reads its records from, or the list of a DataLoader's operations."""
    return any(vars(node).get(name) is part for name in ("_source", "_data_source", "_operations")) and part is not None


def _reader_of(loader: GrainLoader) -> PythonStage | None:
    readers = [stage for stage in loader.root.walk() if stage.name == "to_iter_dataset"]
    return readers[0] if len(readers) == 1 else None


def _last_before_batching(loader: GrainLoader) -> PythonStage:
    """Return the last of the maps that follow the reader. Workers that end there keep the order of the examples."""
    reader = _reader_of(loader)
    assert reader is not None
    return [reader, *itertools.takewhile(lambda stage: stage.kind == "map", loader.root.downstream(reader))][-1]
