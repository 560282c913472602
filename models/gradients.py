"""Each example's gradient, and its norm."""

import contextlib
import json
import weakref
from collections.abc import Callable, Hashable, MutableMapping, Sequence

import keras
import tensorflow as tf

from dsource import keras_compat
from dsource.errors import DsourceError
from dsource.keras_compat import CompiledLoss, LossArgument, all_layers
from dsource.models.methods import MEMORY_LIMIT, check_options, require_tensorflow, warn_of_fallback
from dsource.models.tensorflow.batches import Batch, as_batch, leaves, map_leaves, specs_of, with_leaves
from dsource.models.tensorflow.engine import Engine
from dsource.models.tensorflow.graphs import Traced, build_scope, trace
from dsource.models.tensorflow.network import Network
from dsource.models.tensorflow.precision import full_float32
from dsource.nest import Element

_ENGINES_PER_MODEL = 8
# By model and settings: an engine, and the graph of each of its methods that has been called eagerly.
_engines: MutableMapping[keras.Model, dict[Hashable, tuple[Engine, dict[object, Traced]]]] = weakref.WeakKeyDictionary()


def per_example_gradients(
    model: keras.Model,
    loss: LossArgument,
    x: Element,
    y: Element,
    *,
    method: str = "auto",
    variables: Sequence[keras.Variable] | None = None,
    sample_weight: Element = None,
    training: bool = True,
    memory_limit: int = MEMORY_LIMIT,
) -> list[tf.Tensor]:
    """Return a tensor of shape (batch, *variable.shape) for each of `variables`, by default the trainable ones.

    Row i is the gradient of the loss on example i alone, with its weight and its activity penalties but without
    weight penalties. `loss` is anything that `compile` takes. `method` is `auto`, `rules`, `vectorized` or `loop`;
    one that cannot apply falls back with a warning. The work is done in chunks of about `memory_limit` bytes, which
    does not count the result. Raises `DsourceError` if the model mixes examples.
    """
    return _compute(Engine.gradients, model, loss, (x, y, sample_weight), method, variables, training, memory_limit)


def per_example_norms(
    model: keras.Model,
    loss: LossArgument,
    x: Element,
    y: Element,
    *,
    method: str = "auto",
    variables: Sequence[keras.Variable] | None = None,
    sample_weight: Element = None,
    training: bool = True,
    memory_limit: int = MEMORY_LIMIT,
) -> tf.Tensor:
    """Return the L2 norm of each example's gradient over all of `variables`: shape (batch,).

    Takes the arguments of `per_example_gradients`, and avoids building the gradients where a rule can.
    """
    return _compute(Engine.norms, model, loss, (x, y, sample_weight), method, variables, training, memory_limit)


@tf.autograph.experimental.do_not_convert
def _compute(
    quantity: Callable[[Engine, Batch], Element],
    model: keras.Model,
    loss: LossArgument,
    data: Element,
    method: str,
    variables: Sequence[keras.Variable] | None,
    training: bool,
    memory_limit: int,
) -> Element:
    require_tensorflow("Per-example gradients")
    check_options(method, memory_limit)
    if not isinstance(model, keras.Layer):
        raise DsourceError(f"The model must be a keras.Model, not a {keras_compat.type_name(model)}.")
    batch = as_batch(data)
    if model not in _engines and not all(layer.built for layer in all_layers(model)):
        x = map_leaves(lambda tensor: keras.KerasTensor((1, *tensor.shape[1:]), tensor.dtype.name), batch.x)
        with build_scope():
            keras_compat.build_layers(model, x, training=training)
    engines = _engines.setdefault(model, {})
    chosen, spec = _chosen_variables(model, variables), _signature(model, batch)
    key = (  # `rules` has the plan of `auto`, and differs only by its warning.
        (method.replace("rules", "auto"), training, memory_limit, repr(spec)),
        (repr(tf.nest.map_structure(lambda _: None, loss)), *map(_loss_identity, tf.nest.flatten(loss))),
        tuple(map(id, chosen)),
        tuple((id(layer), layer.trainable, layer.dtype_policy.name) for layer in all_layers(model)),
    )
    if key not in engines:
        network = Network(weakref.proxy(model), chosen, training)  # The engine must not keep the model alive.
        compiled = CompiledLoss(loss, output_names=getattr(model, "output_names", None))
        engines[key] = Engine(network, compiled, spec, batch, method=method, memory_limit=memory_limit), {}
        if len(engines) > _ENGINES_PER_MODEL:
            del engines[next(iter(engines))]
    engine, graphs = engines[key]
    warn_of_fallback(engine.plan.choices, method, stacklevel=4)
    batch = engine.seeded(batch)
    if not tf.executing_eagerly():
        return quantity(engine, batch)
    if quantity not in graphs:
        graphs[quantity] = trace(lambda batch: quantity(engine, batch), engine.spec)
    with full_float32():
        return graphs[quantity](batch)


def _chosen_variables(model: keras.Model, variables: Sequence[keras.Variable] | None) -> list[keras.Variable]:
    if variables is None:
        return model.trainable_variables
    known = {id(alias): own for own in model.weights for alias in (own, own.value)}
    for variable in variables:
        if id(variable) not in known or not keras.backend.is_float_dtype(known[id(variable)].dtype):
            name = getattr(variable, "path", type(variable).__name__)
            raise DsourceError(f"{name} is not a floating-point weight of {model.name!r}. Choose from model.weights.")
    return [known[id(variable)] for variable in variables]


def _signature(model: keras.Model, batch: Batch) -> Batch:
    """Return the batch's spec, open on the axes that the model declares open, so that other lengths share a plan."""
    spec, functional = specs_of(batch), keras_compat.functional_graph(model)
    if functional is None or not any(None in tensor.shape[1:] for tensor in functional.inputs):
        return spec

    def opened(given: Element, declared: Element) -> Element:
        def one(tensor: tf.TensorSpec, wanted: keras.KerasTensor) -> tf.TensorSpec:
            sizes = [size if known else None for size, known in zip(tensor.shape, wanted.shape, strict=False)]
            return tf.TensorSpec([*sizes, *tensor.shape[len(sizes) :]], tensor.dtype)

        tensors, wanted = leaves(given), tf.nest.flatten(declared)
        if len(tensors) != len(wanted) or isinstance(given, dict) != isinstance(declared, dict):
            return given
        return with_leaves(given, map(one, tensors, wanted))

    outputs = functional.output
    return Batch(opened(spec.x, functional.input), opened(spec.y, outputs), opened(spec.weight, outputs))


def _loss_identity(loss: LossArgument) -> Hashable:
    """Return a key that Keras' own losses with equal settings share, so that one made for each call costs nothing."""
    parts = (type(loss), getattr(loss, "fn", None))
    if isinstance(loss, keras.Loss) and all(getattr(part, "__module__", "").startswith("keras.") for part in parts):
        with contextlib.suppress(TypeError):  # A setting is an array or a tensor.
            return id(type(loss)), json.dumps(loss.get_config())
    return loss if isinstance(loss, Hashable) else id(loss)
