"""A Keras model on the JAX backend, whose dispatch is asynchronous."""

import contextlib
from collections.abc import Iterator

import jax
import keras
import numpy as np

from dsource import keras_compat, nest
from dsource.modes import Mode
from dsource.nest import Batch, Element
from dsource.profiling.consumers.frameworks import JAX
from dsource.profiling.consumers.keras_model import KerasConsumer


class JaxConsumer(KerasConsumer):
    """Each step uses up the arrays of the state that it is given. As in `fit`, those are the model's own, so that the
    device holds them once. The model gets the latest ones back at `synchronize`.
    """

    prefetch_advice = JAX.prefetch_advice

    def __init__(self, model: keras.Model, mode: Mode, device: str) -> None:
        super().__init__(model, mode, device)
        self._device = JAX.device(device)
        self._variables: list[list[keras.Variable]] = []
        self._state: Element = None  # while the model lacks it
        self._outputs: Element = None

    @contextlib.contextmanager
    def borrowing(self) -> Iterator[None]:
        with super().borrowing():
            try:
                yield
            finally:
                self._state = self._outputs = None

    def step(self, batch: Batch) -> None:
        batch = self.place(batch)
        function = self.step_function(batch)
        state = self._state or tuple([variable.value for variable in group] for group in self._variables)
        previous = self._outputs
        self._outputs, self._state = function(state, iter([batch]))
        # One step stays queued, as in `fit`, so the device works while the next batch is fetched.
        jax.block_until_ready(previous)

    def build(self, batch: Batch) -> None:
        super().build(batch)
        model = self.model
        self._variables = [model.trainable_variables, model.non_trainable_variables]
        if self.mode is Mode.TRAIN:
            self._variables.append(model.optimizer.variables)
        if self.mode is not Mode.INFER:
            self._variables.append(model.metrics_variables)
        # The user may hold one of these arrays too, so each is swapped for a copy, one at a time.
        for variable in nest.flatten(self._variables):
            own = jax.numpy.copy(variable.value)
            if keras.distribution.distribution() is None:
                own = jax.device_put(own, self._device)
            keras_compat.store_value(variable, own.block_until_ready())

    def synchronize(self) -> None:
        state, self._state = self._state or (), None
        # A step that assigns the variables itself returns no arrays.
        for variables, arrays in zip(self._variables, state, strict=False):
            for variable, array in zip(variables, arrays, strict=False):
                keras_compat.store_value(variable, array)
        jax.block_until_ready((self._outputs, state))

    def is_placed(self, batch: Batch) -> bool:
        return all(isinstance(leaf, jax.Array) and self._device in leaf.devices() for leaf in nest.flatten(batch))

    def place(self, batch: Batch) -> Element:
        batch = nest.map_structure(lambda leaf: leaf if isinstance(leaf, jax.Array) else np.asarray(leaf), batch)
        if keras.distribution.distribution() is None:
            return jax.device_put(batch, self._device)
        return keras_compat.distribute_jax_batch(batch)

    def wait_for(self, batch: Batch) -> None:
        jax.block_until_ready(batch)
