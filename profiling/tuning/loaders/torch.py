"""The workers of PyTorch's DataLoader: how many there are, whether they persist, and how far they read ahead."""

import ast
import copy
import dis
import functools
import inspect
import itertools
import linecache
from collections.abc import Iterator
from types import FunctionType

from dsource.elements import is_a
from dsource.nest import Element
from dsource.profiling.audit.workers import draws_of_data_loader
from dsource.profiling.tuning.changes import REMADE
from dsource.profiling.tuning.loaders.knobs import IN_PROCESSES, Knobs, Step, Values, call_of, counts_above
from dsource.profiling.tuning.loaders.sharing import open_handle, workers_repeat_a_generator
from dsource.profiling.tuning.observations import MOST_ELEMENTS, Observation
from dsource.profiling.tuning.source.operations import SetArguments
from dsource.usercode import is_users_file

_POSITIONAL = ("dataset", "batch_size", "shuffle", "sampler", "batch_sampler", "num_workers")
_WAITING_WORKERS = (8, 16, 32)
_USUAL_PREFETCH = 2
_READING = ("__init__", "__getitem__", "__getitems__", "__iter__", "__next__", "__len__", "__setstate__")
_PERSISTING = "The workers keep their copies of the data set, so a change to it between epochs does not reach them."


class TorchKnobs(Knobs):
    def ladders(self, chosen: Values) -> Iterator[list[Step]]:
        data, persists = self.data, self._persistence()
        if data.num_workers and persists:
            yield [self._step("persistent-workers", "Keep the workers between epochs", persists)]
        counts = counts_above(data.num_workers, _WAITING_WORKERS)
        persists = {} if chosen else persists
        yield [
            self._workers(count, persists) for count in counts if count <= (self.loader.original.num_batches or count)
        ]
        if not chosen.get("num_workers", data.num_workers):
            yield [self._workers(1, persists)]  # It works while the step does, and repeats nothing.
        if chosen.get("num_workers", data.num_workers):
            factor = 4 * (data.prefetch_factor or _USUAL_PREFETCH)
            yield [self._step("prefetch", f"Let each worker read {factor} batches ahead", {"prefetch_factor": factor})]

    def build(self, values: Values) -> Element:
        twin = copy.copy(self.data)
        vars(twin).update(values, _iterator=None)  # A DataLoader refuses to have some of them set.
        if twin.num_workers and twin.prefetch_factor is None:
            twin.prefetch_factor = _USUAL_PREFETCH
        return twin

    def to_read(self, values: Values, *, in_fixed_order: bool) -> Element:
        twin = self.build(values)
        if in_fixed_order and not self._is_stream:
            twin.__dict__["sampler" if twin.batch_sampler is None else "batch_sampler"] = self._indices
        return twin

    def keeps_workers(self, values: Values) -> bool:
        return bool(values.get("persistent_workers", self.data.persistent_workers))

    def hazard(self, values: Values, original: Observation) -> str | None:
        count, handle = values.get("num_workers", 0), open_handle(self._data_sets)
        if handle and count:
            return f"would have the workers share the open file `{handle}`"
        if values.get("persistent_workers") and self._setter():
            return f"would keep `{self._setter()}` from reaching the workers"
        if self._is_stream and count > 1:
            if not any("get_worker_info" in method.__code__.co_names for method in self._methods()):
                return "would repeat every example, as the IterableDataset does not shard by get_worker_info()"
            if original.random:
                return "could repeat the stream's random draws in each worker"
        if self._is_stream or not (count or "persistent_workers" in values):
            return None
        # Two workers show as much as any number, and start sooner.
        if self._repeats_draws(min(2, count or self.data.num_workers), self.keeps_workers(values)):
            return "would repeat random draws, as each worker starts with a copy of the same generator"
        return None

    @functools.cache  # noqa: B019
    def _repeats_draws(self, count: int, persists: bool) -> bool:
        twin = self.build({"num_workers": count, "persistent_workers": persists})
        shared = self.reader.run(lambda: draws_of_data_loader(twin))
        if shared and (shared.workers or shared.epochs):
            return True
        return self.reader.run(lambda: workers_repeat_a_generator(twin))

    @property
    def _is_stream(self) -> bool:
        return is_a(self.data.dataset, "torch", "IterableDataset")

    @property
    def _data_sets(self) -> list[object]:
        return [stage.dataset for stage in self.loader.root.walk() if stage.kind in ("dataset", "select")]

    @functools.cached_property
    def _indices(self) -> list[object]:
        twin = self.loader.copy().original
        sampler = twin.sampler if twin.batch_sampler is None else twin.batch_sampler
        return list(itertools.islice(sampler, MOST_ELEMENTS + 1))

    def _methods(self) -> list[FunctionType]:
        """Return the methods that the user wrote for the data sets, with the setters of properties."""
        members = [each for data in self._data_sets for kind in type(data).__mro__ for each in vars(kind).values()]
        functions = filter(inspect.isfunction, (getattr(each, "fset", each) for each in members))
        return [each for each in functions if is_users_file(each.__code__.co_filename)]

    def _setter(self) -> str | None:
        """Return a method or an assignment by which the script may change a data set between epochs."""
        methods = self._methods()
        used_inside = {name for each in methods if each.__name__ in _READING[1:] for name in each.__code__.co_names}
        for method in methods:
            assigns = any(step.opname == "STORE_ATTR" for step in dis.get_instructions(method))
            changes = assigns or "shuffle" in method.__code__.co_names
            if changes and method.__name__ not in (*_READING, *used_inside):
                return method.__name__
        attributes = {name for data in self._data_sets for name in getattr(data, "__dict__", ())}
        for file in {caller.frame.f_code.co_filename for caller in self.callers_of(self.data)}:
            for changed in _changed_in_loops(file):
                if attributes.intersection(changed.split(".")[1:]):
                    return changed
        return next(("set_epoch" for data in self._data_sets if hasattr(data, "set_epoch")), None)

    def _persistence(self) -> Values:
        if self.data.persistent_workers:
            return {}
        if self.settings.epochs == 1:
            if self.data.num_workers:
                self.notes.append("Persistent workers were not tried, since there is one epoch. Pass --epochs N.")
            return {}
        if self.settings.runs_each_epoch(self.callers_of(self.data)):
            self.notes.append(f"The workers were not made persistent. {REMADE}")
            return {}
        if self._setter():
            self.notes.append(f"The workers were not made persistent, since `{self._setter()}` would not reach them.")
            return {}
        return {"persistent_workers": True}

    def _workers(self, count: int, persists: Values) -> Step:
        title = f"Load batches in {count} worker processes" if count > 1 else "Load batches in a worker process"
        return self._step("workers", title, {"num_workers": count, **persists})

    def _step(self, rewrite: str, title: str, values: Values) -> Step:
        caller = next((each for each in self.callers_of(self.data)[:1] if each.callee is None), None)
        operation = SetArguments(
            call=call_of(caller),
            words=self.words(caller, "Pass to the DataLoader:", values),
            values=values,
            positional=_POSITIONAL,
            present={name: getattr(self.data, name) for name in values},
            only_with="num_workers",
        )
        count, caveats = values.get("num_workers", 0), []
        if count and not self.data.num_workers:
            caveats.append(IN_PROCESSES.format(code="The data set's code"))
        if "persistent_workers" in values:
            caveats.append(_PERSISTING)
        return Step(
            rewrite=rewrite,
            title=title,
            values=values,
            operations=(operation,),
            caveat=" ".join(caveats) or None,
            reorders=self._is_stream and count > 1,
            needs_step=count == 1 or rewrite == "prefetch",
        )


def _changed_in_loops(file: str) -> Iterator[str]:
    """Yield the attributes of other objects that the file's loops assign to or shuffle, such as `data.epoch`."""
    try:
        tree = ast.parse("".join(linecache.getlines(file)))
    except SyntaxError:
        return
    for loop in (node for node in ast.walk(tree) if isinstance(node, ast.For | ast.While)):
        for node in ast.walk(loop):
            changed = []
            if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
                changed = [ast.unparse(node)]
            elif isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Store):
                changed = [ast.unparse(node.value)]
            elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith("shuffle"):
                changed = [ast.unparse(argument) for argument in node.args]
            yield from (name for name in changed if name.rpartition(".")[0] != "self")
