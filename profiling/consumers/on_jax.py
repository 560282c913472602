"""A Keras model on the JAX backend, whose dispatch is asynchronous."""

import jax
import keras
import numpy as np

from dsource import keras_compat, nest
from dsource.modes import Mode
from dsource.nest import Element
from dsource.profiling.consumers.keras_model import KerasConsumer


class JaxConsumer(KerasConsumer):
    prefetch_advice = "Prefetch to the device: call jax.device_put on batches a few steps ahead, in a thread."

    def __init__(self, model: keras.Model, mode: Mode, device: str) -> None:
        super().__init__(model, mode, device)
        kind, _, index = device.partition(":")
        self._device = jax.devices(kind)[int(index)]
        self._state: Element = None
        self._outputs: Element = None

    def step(self, batch: Element) -> None:
        batch = self.place(batch)
        function = self.step_function(batch)
        previous = self._outputs
        self._outputs, self._state = function(self._state, iter([batch]))
        # One step stays queued, as in `fit`, so the device works while the next batch is fetched.
        jax.block_until_ready(previous)

    def build(self, batch: Element) -> None:
        super().build(batch)
        state = keras_compat.jax_state(
            self.model, optimizer=self.mode is Mode.TRAIN, metrics=self.mode is not Mode.INFER
        )
        # Copies, because each step consumes the buffers of its state.
        self._state = jax.tree.map(jax.numpy.copy, state)
        if keras.distribution.distribution() is None:
            self._state = jax.device_put(self._state, self._device)

    def synchronize(self) -> None:
        jax.block_until_ready((self._outputs, self._state))

    def place(self, batch: Element) -> Element:
        batch = nest.map_structure(lambda leaf: leaf if isinstance(leaf, jax.Array) else np.asarray(leaf), batch)
        if keras.distribution.distribution() is None:
            return jax.device_put(batch, self._device)
        return keras_compat.distribute_jax_batch(batch)

    def wait_for(self, batch: Element) -> None:
        jax.block_until_ready(batch)

    def peak_bytes(self) -> int | None:
        return (self._device.memory_stats() or {}).get("peak_bytes_in_use")
