"""A Keras model on the JAX backend, whose dispatch is asynchronous."""

from typing import Any

import jax
import keras
import numpy as np
from keras.src.backend.jax.trainer import _data_to_jax_arrays_on_devices

from dsource import nest
from dsource.modes import Mode
from dsource.profiling.consumers.keras_model import KerasConsumer


class JaxConsumer(KerasConsumer):
    def __init__(self, model: keras.Model, mode: Mode, device: str) -> None:
        super().__init__(model, mode, device)
        kind, _, index = device.partition(":")
        self._device = jax.devices(kind)[int(index)]
        self._state: Any = None
        self._outputs: Any = None

    def step(self, batch: Any) -> None:
        batch = self.place(batch)
        function = self.step_function(batch)
        previous = self._outputs
        self._outputs, self._state = function(self._state, iter([batch]))
        # One step stays queued, as in `fit`, so the device works while the next batch is fetched.
        jax.block_until_ready(previous)

    def build(self, batch: Any) -> None:
        super().build(batch)
        state = self.model._get_jax_state(
            trainable_variables=True,
            non_trainable_variables=True,
            optimizer_variables=self.mode is Mode.TRAIN,
            metrics_variables=self.mode is not Mode.INFER,
        )
        # Copies, because each step consumes the buffers of its state.
        self._state = jax.tree.map(jax.numpy.copy, state)
        if keras.distribution.distribution() is None:
            self._state = jax.device_put(self._state, self._device)

    def synchronize(self) -> None:
        jax.block_until_ready((self._outputs, self._state))

    def place(self, batch: Any) -> Any:
        batch = nest.map_structure(lambda leaf: leaf if isinstance(leaf, jax.Array) else np.asarray(leaf), batch)
        if keras.distribution.distribution() is None:
            return jax.device_put(batch, self._device)
        return _data_to_jax_arrays_on_devices(batch)

    def wait_for(self, batch: Any) -> None:
        jax.block_until_ready(batch)

    def peak_bytes(self) -> int | None:
        return (self._device.memory_stats() or {}).get("peak_bytes_in_use")
