"""A Grain MapDataset, IterDataset or DataLoader behind the Loader interface."""

import copy
import dataclasses
from collections.abc import Callable, Iterator

from dsource.elements import is_a
from dsource.nest import Element
from dsource.pipeline.grain.graph import Node, read_dataset
from dsource.pipeline.python.batches import Batches
from dsource.pipeline.python.loader import PythonLoader
from dsource.pipeline.python.stage import PythonStage


class GrainLoader(PythonLoader):
    """Grain keeps all state in its iterators, so a copy is only a matter of closing each one."""

    @property
    def is_data_loader(self) -> bool:
        return is_a(self.original.original, "grain", "DataLoader")

    @property
    def sources(self) -> list[object]:
        """The objects from which records are read."""
        if self.is_data_loader:
            return [self.original.original._data_source]
        return [stage.dataset._source for stage in self.root.walk() if hasattr(stage.dataset, "_source")]

    def _read_graph(self) -> PythonStage:
        data = self.original.original
        if self.is_data_loader and not hasattr(data, "_dataset"):  # Older ones are not built from data sets.
            return super()._read_graph()
        if self.is_data_loader:
            return read_dataset(data._dataset)
        return read_dataset(data)

    def read_options(self, reader: PythonStage) -> dict[str, int]:
        """Return the settings of the stage that `to_iter_dataset` made."""
        options = reader.dataset._read_options
        return {"num_threads": int(options.num_threads), "prefetch_buffer_size": int(options.prefetch_buffer_size)}

    def with_read_options(self, reader: PythonStage, **changes: int) -> Element:
        """Return the user's data with other settings for that stage."""
        data, options = self.original.original, dataclasses.replace(reader.dataset._read_options, **changes)
        if self.is_data_loader:
            return self.with_arguments(read_options=options)
        if reader.arguments.get("is_implicit"):
            return data.to_iter_dataset(options)

        def change(node: Node) -> Node:
            twin = copy.copy(node)
            twin._read_options = options
            return twin

        return self.with_node(reader, change)

    def with_node(self, stage: PythonStage, change: Callable[[Node], Node]) -> Element:
        """Return the user's data set with one node replaced by what `change` makes of it."""

        def rebuilt(node: Node) -> Node:
            if node is stage.dataset:
                return change(node)
            twin = copy.copy(node)
            twin._parents = tuple(map(rebuilt, node.parents))
            return twin

        return rebuilt(self.original.original)

    def with_arguments(self, **changes: object) -> Element:
        """Return the user's DataLoader, made again with other arguments."""
        data = self.original.original
        names = ("data_source", "sampler", "operations", "shard_options", "read_options")
        arguments = {name: getattr(data, f"_{name}") for name in names}
        arguments["worker_count"] = data.multiprocessing_options.num_workers
        arguments["worker_buffer_size"] = data.multiprocessing_options.per_worker_buffer_size
        return type(data)(**arguments | changes)

    def _copy(self) -> Batches:
        return _Epochs(self.original.original)


class _Epochs(Batches):
    def __iter__(self) -> Iterator[Element]:
        iterator = iter(self.original)
        try:
            yield from map(self.convert, iterator)
        finally:
            close = getattr(getattr(iterator, "_iterator", iterator), "close", None)
            if close:
                close()
