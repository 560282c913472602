"""A Grain MapDataset, IterDataset or DataLoader behind the Loader interface."""

from collections.abc import Iterator

from dsource.elements import is_a
from dsource.nest import Element
from dsource.pipeline.grain.graph import read_dataset
from dsource.pipeline.python.batches import Batches
from dsource.pipeline.python.loader import PythonLoader
from dsource.pipeline.python.stage import PythonStage


class GrainLoader(PythonLoader):
    """Grain keeps all state in its iterators, so a copy is only a matter of closing each one."""

    @property
    def is_data_loader(self) -> bool:
        return is_a(self.original.original, "grain", "DataLoader")

    def _read_graph(self) -> PythonStage:
        data = self.original.original
        if self.is_data_loader and not hasattr(data, "_dataset"):  # Older ones are not built from data sets.
            return super()._read_graph()
        if self.is_data_loader:
            return read_dataset(data._dataset)
        return read_dataset(data)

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
