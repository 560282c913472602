"""A PyTorch DataLoader behind the Loader interface."""

import copy
import random
from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from dsource.nest import Element
from dsource.pipeline.loader import Workspace
from dsource.pipeline.python.batches import Batches
from dsource.pipeline.python.loader import PythonLoader
from dsource.pipeline.python.stage import PythonStage
from dsource.pipeline.torch.graph import read_data_loader

if TYPE_CHECKING:
    pass


class TorchLoader(PythonLoader):
    """Copies share the user's data set, and have samplers and workers of their own."""

    def __init__(self, batches: Batches, workspace: Workspace) -> None:
        import torch

        super().__init__(batches, workspace)
        self.data: torch.utils.data.DataLoader = batches.original
        self._copies: list[torch.utils.data.DataLoader] = []
        holders = (self.data, self.data.sampler, getattr(self.data.batch_sampler, "sampler", None))
        # Without a generator of its own, each epoch draws its seed from the global one.
        generators = [torch.default_generator, *(getattr(holder, "generator", None) for holder in holders)]
        self._states = [(each, each.get_state()) for each in generators if isinstance(each, torch.Generator)]

    def _read_graph(self) -> PythonStage:
        return read_data_loader(self.data, self.original.num_batches)

    def _copy(self) -> Batches:
        twin = copy.copy(self.data)
        # A DataLoader refuses to have these set. `_iterator` holds its persistent workers.
        attributes = vars(twin)
        attributes.update(_iterator=None, sampler=_copy_of_sampler(twin.sampler))
        attributes["batch_sampler"] = _copy_of_sampler(twin.batch_sampler)
        self._copies.append(twin)
        return _Epochs(twin)

    def stop_workers(self) -> None:
        for twin in self._copies:
            _shut_down(twin._iterator)
            twin._iterator = None

    def restore(self) -> None:
        super().restore()
        for generator, state in self._states:
            generator.set_state(state)


class _Epochs(Batches):
    def __iter__(self) -> Iterator[Element]:
        """Start the workers when the first batch is asked for, so that its wait includes them."""
        iterator = iter(self.original)
        try:
            yield from map(self.convert, iterator)
        finally:
            if not self.original.persistent_workers:
                _shut_down(iterator)


def _copy_of_sampler(sampler: object) -> object:
    """Return a shallow copy, since a sampler may count its epochs. One that can be read only once is shared."""
    if not hasattr(sampler, "__dict__") or isinstance(sampler, Iterator):
        return sampler
    twin = copy.copy(sampler)
    if "sampler" in vars(twin):
        vars(twin)["sampler"] = _copy_of_sampler(vars(twin)["sampler"])
    for name, value in vars(twin).items():
        if type(value) in (random.Random, np.random.Generator, np.random.RandomState):
            vars(twin)[name] = copy.deepcopy(value)
    return twin


def _shut_down(iterator: object) -> None:
    shut_down = getattr(iterator, "_shutdown_workers", None)
    if shut_down:
        shut_down()
