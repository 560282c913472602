"""Gradients, norms and losses of the examples in a batch, outside of training."""

from collections.abc import Callable, Sequence

import keras
import tensorflow as tf

from dsource import keras_compat
from dsource.keras_compat import CompiledLoss
from dsource.models.methods import Choice
from dsource.models.step.clipping import Clipping
from dsource.models.tensorflow.batches import Batch, as_batch, leaves, map_leaves, specs_of, with_leaves
from dsource.models.tensorflow.engine import Engine
from dsource.models.tensorflow.graphs import Traced, build_scope, trace
from dsource.models.tensorflow.network import Network
from dsource.models.tensorflow.precision import full_float32
from dsource.nest import Element, Specs

_SHAPES_KEPT = 8


@tf.autograph.experimental.do_not_convert
def build_network(model: keras.Model, data: Element, *, training: bool) -> None:
    x = map_leaves(lambda tensor: keras.KerasTensor((1, *tensor.shape[1:]), tensor.dtype.name), as_batch(data).x)
    with build_scope():
        keras_compat.build_layers(model, x, training=training)


def compiled(function: Callable[..., Element]) -> Callable[..., Element]:
    return tf.function(function, autograph=False)


class Measurer:
    """Measures batches of `(x, y, sample_weight)` at the model's present weights."""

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
        self._network, self._loss = Network(model, list(variables), training), loss
        self._method, self._memory_limit = method, memory_limit
        # By spec: an engine, and the graph of each quantity that has been asked for eagerly.
        self._engines: dict[str, tuple[Engine, dict[object, Traced]]] = {}
        self._widest: Batch | None = None

    @tf.autograph.experimental.do_not_convert
    def plan(self, data: Element) -> Sequence[Choice]:
        batch = as_batch(data)
        return self._engine(batch, _signature(self._network.model, batch))[0].plan.choices

    def gradients(self, data: Element) -> list[tf.Tensor]:
        return self._run(Engine.gradients, data)

    def norms(self, data: Element) -> tf.Tensor:
        return self._run(Engine.norms, data)

    def losses_norms_and_outputs(self, data: Element) -> tuple[tf.Tensor, tf.Tensor, Element]:
        """Measure one batch of many. One of a new shape is traced for all the shapes so far."""
        spec = specs_of(as_batch(data))
        if self._widest is not None:
            spec = map_leaves(lambda old, new: old.most_specific_common_supertype([new]), self._widest, spec)
        self._widest = spec
        return self._run(_losses_norms_and_outputs, data, spec)

    @tf.autograph.experimental.do_not_convert
    def _run(self, quantity: Callable[[Engine, Batch], Element], data: Element, spec: Batch | None = None) -> Element:
        batch = as_batch(data)
        engine, graphs = self._engine(batch, spec or _signature(self._network.model, batch))
        batch = engine.seeded(batch)
        if not tf.executing_eagerly():
            return quantity(engine, batch)
        if quantity not in graphs:
            graphs[quantity] = trace(lambda batch: quantity(engine, batch), engine.spec)
        with full_float32():
            return graphs[quantity](batch)

    def _engine(self, batch: Batch, spec: Batch) -> tuple[Engine, dict[object, Traced]]:
        key = repr(spec)
        if key not in self._engines:
            engine = Engine(
                self._network, self._loss, spec, batch, method=self._method, memory_limit=self._memory_limit
            )
            self._engines[key] = engine, {}
            if len(self._engines) > _SHAPES_KEPT:
                del self._engines[next(iter(self._engines))]
        return self._engines[key]


def _losses_norms_and_outputs(engine: Engine, batch: Batch) -> tuple[tf.Tensor, tf.Tensor, Element]:
    report = engine.clipped_sum(batch, Clipping(None)).rows
    return report.losses[0], report.norms, report.prediction.values


def _signature(model: keras.Model, batch: Batch) -> Batch:
    """Return the batch's spec, open on the axes that the model declares open, so that other lengths share a plan."""
    spec, functional = specs_of(batch), keras_compat.functional_graph(model)
    if functional is None or not any(None in tensor.shape[1:] for tensor in functional.inputs):
        return spec

    def opened(given: Element, declared: Specs) -> Element:
        def one(tensor: tf.TensorSpec, wanted: keras.KerasTensor) -> tf.TensorSpec:
            sizes = [size if known else None for size, known in zip(tensor.shape, wanted.shape, strict=False)]
            return tf.TensorSpec([*sizes, *tensor.shape[len(sizes) :]], tensor.dtype)

        tensors, wanted = leaves(given), tf.nest.flatten(declared)
        if len(tensors) != len(wanted) or isinstance(given, dict) != isinstance(declared, dict):
            return given
        return with_leaves(given, map(one, tensors, wanted))

    outputs = functional.output
    return Batch(opened(spec.x, functional.input), opened(spec.y, outputs), opened(spec.weight, outputs))
