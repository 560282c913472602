"""Gradients, norms and losses of the examples in a batch, outside of training."""

from collections.abc import Callable, Sequence

import jax
import keras

from dsource import keras_compat, nest
from dsource.keras_compat import CompiledLoss
from dsource.models.jax.batches import Batch, as_batch, row_count, take_rows, with_fillers
from dsource.models.jax.engine import Engine
from dsource.models.jax.network import Network, Values, full_float32
from dsource.models.methods import Choice
from dsource.nest import Element


def build_network(model: keras.Model, data: Element, *, training: bool) -> None:
    def symbolic(array: Element) -> keras.KerasTensor:
        return keras.KerasTensor((1, *array.shape[1:]), jax.dtypes.canonicalize_dtype(array.dtype).name)

    keras_compat.build_layers(model, nest.map_structure(symbolic, as_batch(data).x), training=training)


def compiled(function: Callable[..., Element]) -> Callable[..., Element]:
    return jax.jit(function)


class Measurer:
    """Measures batches of `(x, y, sample_weight)` at the model's present weights. It compiles once for each shape."""

    def __init__(
        self,
        model: keras.Model,
        loss: CompiledLoss,
        variables: Sequence[keras.Variable],
        *,
        training: bool,
        method: str,
        memory_limit: int,
    ) -> None:
        network = Network(model, loss, variables, training=training)
        self._engine = Engine(network, method=method, memory_limit=memory_limit)
        self._gradients, self._report = jax.jit(self._engine.gradients), jax.jit(self._engine.report)

    def plan(self, data: Element) -> Sequence[Choice]:
        return self._engine.plan(as_batch(data)).choices

    def gradients(self, data: Element) -> list[jax.Array]:
        return self._run(self._gradients, data)

    def norms(self, data: Element) -> jax.Array:
        return self._run(self._report, data).norms

    def losses_norms_and_outputs(self, data: Element) -> tuple[jax.Array, jax.Array, Element]:
        norms, outcome = self._run(self._report, data)
        return outcome.losses[0], norms, outcome.prediction.values

    def _run(self, measure: Callable[[Values, Batch], Element], data: Element) -> Element:
        batch, network = as_batch(data), self._engine.network
        is_empty = not row_count(batch)
        if is_empty:
            batch = with_fillers(batch, 1)
        if self._engine.plan(batch).is_random:
            batch = batch._replace(seeds=network.draw_seeds(row_count(batch)))
        with full_float32():
            rows = measure(network.values(), batch)
        if is_empty:
            return take_rows(rows, slice(0))
        return rows
