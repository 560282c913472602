"""A Keras model on the PyTorch backend, whose dispatch is asynchronous on a GPU."""

import contextlib
from collections.abc import Iterable, Iterator

import keras
import torch

from dsource import nest
from dsource.modes import Mode
from dsource.nest import Element
from dsource.pipeline.python.batches import Batches
from dsource.profiling.consumers.devices import on_device
from dsource.profiling.consumers.keras_model import KerasConsumer


class TorchConsumer(KerasConsumer):
    prefetch_advice = "Prefetch to the device: pin the batches (pin_memory=True) and copy them with non_blocking=True."

    def __init__(self, model: keras.Model, mode: Mode, device: str) -> None:
        super().__init__(model, mode, device)
        self._cuda: torch.device | None = None
        if device.startswith("gpu"):
            self._cuda = torch.device(device.replace("gpu", "cuda"))
        self._previous_step: torch.cuda.Event | None = None

    def step(self, batch: Element) -> None:
        with on_device(self.device), torch.set_grad_enabled(self.mode is Mode.TRAIN):
            batch = self.place(batch)
            self.step_function(batch)([batch])
        if self._cuda:
            # One step stays queued, as in `fit`, so the device works while the next batch is fetched.
            previous, self._previous_step = self._previous_step, torch.cuda.current_stream(self._cuda).record_event()
            if previous:
                previous.synchronize()

    def build(self, batch: Element) -> None:
        super().build(batch)
        self.model.train(self.mode is Mode.TRAIN)

    def synchronize(self) -> None:
        if self._cuda:
            torch.cuda.synchronize(self._cuda)

    def place(self, batch: Element) -> Element:
        with on_device(self.device):
            return nest.map_structure(keras.ops.convert_to_tensor, batch)

    def feed(self, batches: Iterable[Element]) -> Iterable[Element]:
        if isinstance(batches, Batches) and isinstance(batches.original, torch.utils.data.DataLoader):
            return batches.original  # Its tensors are used as they are, since they may be pinned.
        return batches

    @contextlib.contextmanager
    def borrowing(self) -> Iterator[None]:
        gradients = [(parameter, parameter.grad) for parameter in self.model.parameters()]
        try:
            # Unseeded dropout draws from PyTorch's global generator.
            with torch.random.fork_rng([self._cuda] if self._cuda else []), super().borrowing():
                yield
        finally:
            for parameter, gradient in gradients:
                parameter.grad = gradient

    def peak_bytes(self) -> int | None:
        if self._cuda is None:
            return None
        return torch.cuda.max_memory_allocated(self._cuda)
