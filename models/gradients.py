"""Each example's gradient, and its norm."""

import contextlib
import json
import warnings
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import keras
import tensorflow as tf

from dsource.errors import DsourceError
from dsource.models.engine.batches import Batch, as_batch, each, leaves, specs, trace, with_leaves
from dsource.models.engine.core import Engine
from dsource.models.engine.isolation import build_if_needed
from dsource.models.engine.network import Network
from dsource.models.engine.objective import keras_objective, runs_in_python
from dsource.models.engine.planning import fallback_warning
from dsource.models.methods import MEMORY_LIMIT, check_options, require_tensorflow

PLANS_PER_MODEL = 8
_plans: "weakref.WeakKeyDictionary[keras.Model, dict[Hashable, _Planned]]" = weakref.WeakKeyDictionary()


def per_example_gradients(
    model: keras.Model,
    loss: Any,
    x: Any,
    y: Any,
    *,
    method: str = "auto",
    variables: Sequence[keras.Variable] | None = None,
    sample_weight: Any = None,
    training: bool = True,
    memory_limit: int = MEMORY_LIMIT,
) -> list[tf.Tensor]:
    """One tensor of shape (batch, *variable.shape) for each of `variables`, by default the trainable ones.

    Row i is the gradient of the loss on example i alone, with its weight and its activity penalties but without
    weight penalties. `loss` is anything that `compile` takes. `method` is `auto`, `rules`, `vectorized` or `loop`;
    one that cannot apply falls back with a warning. The work is done in chunks of about `memory_limit` bytes, which
    does not count the result. Raises `DsourceError` if the model mixes examples.
    """
    return _compute(Engine.gradients, model, loss, (x, y, sample_weight), method, variables, training, memory_limit)


def per_example_norms(
    model: keras.Model,
    loss: Any,
    x: Any,
    y: Any,
    *,
    method: str = "auto",
    variables: Sequence[keras.Variable] | None = None,
    sample_weight: Any = None,
    training: bool = True,
    memory_limit: int = MEMORY_LIMIT,
) -> tf.Tensor:
    """The L2 norm of each example's gradient over all of `variables`: shape (batch,).

    Takes the arguments of `per_example_gradients`, and avoids building the gradients where a rule can.
    """
    return _compute(Engine.norms, model, loss, (x, y, sample_weight), method, variables, training, memory_limit)


class _Planned:
    """An engine, and the graphs that eager calls run."""

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self._graphs: dict[Callable[..., Any], Any] = {}

    def run(self, quantity: Callable[[Engine, Batch], Any], batch: Batch) -> Any:
        batch = self.engine.seeded(batch)
        if not tf.executing_eagerly():
            return quantity(self.engine, batch)
        if quantity not in self._graphs:
            self._graphs[quantity] = trace(lambda batch: quantity(self.engine, batch), self.engine.spec)
        return self._graphs[quantity](batch)


@tf.autograph.experimental.do_not_convert
def _compute(
    quantity: Callable[[Engine, Batch], Any],
    model: keras.Model,
    loss: Any,
    data: tuple[Any, Any, Any],
    method: str,
    variables: Sequence[keras.Variable] | None,
    training: bool,
    memory_limit: int,
) -> Any:
    require_tensorflow("Per-example gradients")
    check_options(method, memory_limit)
    if not isinstance(model, keras.Layer):
        raise DsourceError(f"The model must be a keras.Model, not a {type(model).__name__}.")
    batch = as_batch(*data)
    if model not in _plans:
        build_if_needed(model, batch, training=training)
    plans = _plans.setdefault(model, {})
    chosen = _chosen(model, variables)
    spec = _signature(model, batch)
    key = (  # `rules` has the plan of `auto`, and differs only by its warning.
        ("auto" if method == "rules" else method, training, memory_limit, repr(spec)),
        (repr(tf.nest.map_structure(lambda _: None, loss)), *map(_identity, tf.nest.flatten(loss))),
        tuple(map(id, chosen)),
        tuple((id(layer), layer.trainable, layer.dtype_policy.name) for layer in model._flatten_layers()),
    )
    if key not in plans:
        # The plan must not keep the model alive.
        network = Network(weakref.proxy(model), chosen, training)
        objective = keras_objective(loss, None, getattr(model, "output_names", None))
        shapes = each(lambda tensor: tensor.shape, batch.x)
        python_loss = runs_in_python(loss)
        plans[key] = _Planned(
            Engine(network, objective, spec, shapes, method=method, memory_limit=memory_limit, python_loss=python_loss)
        )
        if len(plans) > PLANS_PER_MODEL:
            del plans[next(iter(plans))]
    if warning := fallback_warning(plans[key].engine.plan, method):
        warnings.warn(warning, stacklevel=4)
    return plans[key].run(quantity, batch)


def _chosen(model: keras.Model, variables: Sequence[Any] | None) -> list[keras.Variable]:
    if variables is None:
        return model.trainable_variables
    known = {id(alias): own for own in model.weights for alias in (own, own.value)}
    for variable in variables:
        if id(variable) not in known or not keras.backend.is_float_dtype(known[id(variable)].dtype):
            name = getattr(variable, "path", type(variable).__name__)
            raise DsourceError(f"{name} is not a floating-point weight of {model.name!r}. Choose from model.weights.")
    return [known[id(variable)] for variable in variables]


def _signature(model: keras.Model, batch: Batch) -> Batch:
    """Leaves open the axes that the model declares as open, so that batches of other lengths share a plan."""
    spec = specs(batch)
    functional = getattr(model, "_functional", None) or model
    if not isinstance(functional, keras.Function) or not any(None in t.shape[1:] for t in functional.inputs):
        return spec

    def opened(given: Any, declared: Any) -> Any:
        def one(tensor: tf.TensorSpec, wanted: keras.KerasTensor) -> tf.TensorSpec:
            sizes = [size if known else None for size, known in zip(tensor.shape, wanted.shape, strict=False)]
            return tf.TensorSpec([*sizes, *tensor.shape[len(sizes) :]], tensor.dtype)

        tensors, wanted = leaves(given), tf.nest.flatten(declared)
        paired = len(tensors) == len(wanted) and isinstance(given, dict) == isinstance(declared, dict)
        return with_leaves(given, map(one, tensors, wanted)) if paired else given

    outputs = functional.output
    return Batch(opened(spec.x, functional.input), opened(spec.y, outputs), opened(spec.weight, outputs))


def _identity(loss: Any) -> Hashable:
    """Two of Keras' own losses with the same settings are the same loss, so one made for each call costs nothing."""
    parts = (type(loss), getattr(loss, "fn", None))
    if isinstance(loss, keras.Loss) and all(getattr(part, "__module__", "").startswith("keras.") for part in parts):
        with contextlib.suppress(TypeError):  # A setting is an array or a tensor.
            return id(type(loss)), json.dumps(loss.get_config())
    return loss if isinstance(loss, Hashable) else id(loss)
