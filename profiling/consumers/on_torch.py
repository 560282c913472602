"""A Keras model on the PyTorch backend, whose dispatch is asynchronous on a GPU."""

import contextlib
from collections.abc import Iterable, Iterator

import keras
import torch

from dsource import nest
from dsource.modes import Mode
from dsource.nest import Batch, Element
from dsource.pipeline.python.batches import Batches
from dsource.profiling.consumers.devices import on_device
from dsource.profiling.consumers.frameworks import TORCH
from dsource.profiling.consumers.keras_model import KerasConsumer
from dsource.reading import on_calling_thread


class TorchConsumer(KerasConsumer):
    prefetch_advice = (
        "fit copies each batch as its step begins, which is quicker from DataLoader(pin_memory=True). To hide "
        "the copy, give fit a generator that has moved the next batch to the device, on a second stream."
    )

    def __init__(self, model: keras.Model, mode: Mode, device: str) -> None:
        super().__init__(model, mode, device)
        self._device = torch.device(TORCH.device(device))
        self._previous_step: torch.Event | None = None

    def step(self, batch: Batch) -> None:
        with on_device(self.device), torch.set_grad_enabled(self.mode is Mode.TRAIN):
            batch = self.place(batch)
            function = self.step_function(batch)

        def run() -> None:
            with on_device(self.device), torch.set_grad_enabled(self.mode is Mode.TRAIN):
                function([batch])

        if not self.has_own_memory:
            # PyTorch gets each tensor from malloc, whose main heap gives far more pages back to the system after a
            # step than another thread's does. Faulting them in again can be a fifth of the step that `fit` takes.
            on_calling_thread(run)
            return
        run()
        stream = TORCH.stream(self.device)
        if stream is not None:
            # One step stays queued, as in `fit`, so the device works while the next batch is fetched.
            previous, self._previous_step = self._previous_step, stream.record_event()
            if previous:
                previous.synchronize()

    def build(self, batch: Batch) -> None:
        super().build(batch)
        self.model.train(self.mode is Mode.TRAIN)

    def synchronize(self) -> None:
        TORCH.wait_on(self.device)

    def place(self, batch: Batch) -> Element:
        with on_device(self.device):
            return nest.map_structure(keras.ops.convert_to_tensor, batch)

    def is_placed(self, batch: Batch) -> bool:
        return all(getattr(leaf, "device", None) == self._device for leaf in nest.flatten(batch))

    def feed(self, batches: Iterable[Element]) -> Iterable[Element]:
        if isinstance(batches, Batches) and isinstance(batches.original, torch.utils.data.DataLoader):
            return batches.original  # Its tensors are used as they are, since they may be pinned.
        return super().feed(batches)

    @contextlib.contextmanager
    def borrowing(self) -> Iterator[None]:
        gradients = [(parameter, parameter.grad) for parameter in self.model.parameters()]
        devices, kind = ([self._device], self._device.type) if self.has_own_memory else ([], "cuda")
        try:
            # Unseeded dropout draws from PyTorch's global generator.
            with torch.random.fork_rng(devices, device_type=kind), super().borrowing():
                yield
        finally:
            for parameter, gradient in gradients:
                parameter.grad = gradient
