"""Grain's reading threads, their buffer, and its worker processes."""

import itertools
from collections.abc import Iterator

from dsource.machine import usable_cores
from dsource.nest import Element
from dsource.pipeline.construction import Caller
from dsource.pipeline.grain.loader import GrainLoader
from dsource.pipeline.lengths import finite_length
from dsource.pipeline.python.stage import PythonStage
from dsource.profiling.tuning.changes import THREAD_SAFETY, keywords
from dsource.profiling.tuning.loaders.knobs import IN_PROCESSES, Knobs, Step, Values, call_of
from dsource.profiling.tuning.observations import Observation
from dsource.profiling.tuning.source.operations import Insert, Operation, SetArguments, SetOptions

_READ_OPTIONS = ("num_threads", "prefetch_buffer_size")
_THREADS = (16, 32, 64, 128)  # Grain's default, and more for work that waits
_USUAL_BUFFER = 500
# A spawned worker takes seconds to import the script, and starts anew in each epoch.
_LEAST_EPOCH_FOR_PROCESSES = 8.0


class GrainKnobs(Knobs):
    loader: GrainLoader

    def ladders(self, chosen: Values) -> Iterator[list[Step]]:
        reader = _reader_of(self.loader)
        if reader is None or (self._processes and not self.loader.is_data_loader):
            self.notes.append("Grain is tuned only where it has one to_iter_dataset, and no mp_prefetch yet.")
            return
        present = self.loader.read_options(reader)
        steps = []
        for count in (count for count in _THREADS if count > reader.threads):
            values = {"num_threads": max(count, present["num_threads"])}
            if present["prefetch_buffer_size"] < 2 * count:
                values["prefetch_buffer_size"] = max(_USUAL_BUFFER, 2 * count)
            steps.append(self._reading(reader, "threads", f"Read on {values['num_threads']} threads", values))
        yield steps
        if not chosen and reader.threads > 1:
            values = dict.fromkeys(_READ_OPTIONS, 0)
            yield [self._reading(reader, "threads", "Read without threads, which slow data in memory", values)]
        if not chosen and 0 < present["prefetch_buffer_size"] < _USUAL_BUFFER:
            values = {"prefetch_buffer_size": _USUAL_BUFFER}
            yield [self._reading(reader, "prefetch", f"Read {_USUAL_BUFFER} elements ahead", values)]
        if self._processes < usable_cores() > 1 and self._is_worth_processes(reader, chosen):
            yield [self._in_processes(reader, usable_cores())]
        if self._processes:
            size = self.data.multiprocessing_options.per_worker_buffer_size
            operation = self._on_data_loader(reader, {"worker_buffer_size": 4 * size}, {"worker_buffer_size": size})
            title, values = f"Let each worker read {4 * size} batches ahead", {"worker_buffer_size": 4 * size}
            yield [Step(rewrite="prefetch", title=title, values=values, operations=(operation,), needs_step=True)]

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

    def hazard(self, values: Values, original: Observation) -> str | None:
        if "worker_count" in values and original.random:
            return "could repeat in each process the random draws that do not come from Grain's own seed"
        reader = _reader_of(self.loader)
        if reader and reader.threads <= 1 < values.get("num_threads", 0):
            return next(filter(None, map(self.race_in, self.loader.sources)), None)
        return None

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

    def _is_worth_processes(self, reader: PythonStage, chosen: Values) -> bool:
        """A spawned worker runs the script again, so that must guard its training, and the epoch must be long."""
        callers = self.callers_of(reader.dataset)
        script = callers[-1].frame.f_code if callers else None
        if script is None or (script.co_name == "<module>" and "__name__" not in script.co_names):
            return False
        length = finite_length(self.loader.root) or 1000
        return self.time(0.2, None, chosen).ms * length / 1000 >= _LEAST_EPOCH_FOR_PROCESSES

    def _reading(self, reader: PythonStage, rewrite: str, title: str, values: Values) -> Step:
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
        caveat = THREAD_SAFETY.format(code="The code before to_iter_dataset")
        return Step(
            rewrite=rewrite,
            title=title,
            values=values,
            operations=(operation,),
            caveat=caveat if adds_threads and reader.threads == 1 else None,
            needs_step=not adds_threads,
        )

    def _in_processes(self, reader: PythonStage, count: int) -> Step:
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
        return Step(
            rewrite="workers",
            title=f"Load in {count} worker processes",
            values={"worker_count": count},
            operations=(operation,),
            caveat=IN_PROCESSES.format(code="The pipeline's code"),
            # Each worker filters, and in a DataLoader batches, its own part of the data.
            reorders="filter" in kinds or (self.loader.is_data_loader and "batch" in kinds),
        )

    def _on_data_loader(self, reader: PythonStage, values: Values, present: Values) -> SetArguments:
        caller = self._caller(reader)
        words = self.words(caller, "Pass to Grain's loader:", values)
        return SetArguments(call=call_of(caller), words=words, values=values, present=present)


def _reader_of(loader: GrainLoader) -> PythonStage | None:
    readers = [stage for stage in loader.root.walk() if stage.name == "to_iter_dataset"]
    return readers[0] if len(readers) == 1 else None


def _last_before_batching(loader: GrainLoader) -> PythonStage:
    """Return the last of the maps that follow the reader. Workers that end there keep the order of the examples."""
    reader = _reader_of(loader)
    assert reader is not None
    return [reader, *itertools.takewhile(lambda stage: stage.kind == "map", loader.root.downstream(reader))][-1]
