"""Each example's gradient, and its norm."""

import contextlib
import json
import weakref
from collections.abc import Hashable, MutableMapping, Sequence

import keras

from dsource import keras_compat, nest
from dsource.errors import DsourceError
from dsource.keras_compat import CompiledLoss, LossArgument, all_layers
from dsource.models.backend import Measurer, build_network
from dsource.models.methods import MEMORY_LIMIT, check_options, require_backend, warn_of_fallback
from dsource.nest import Element

_SETTINGS_PER_MODEL = 8
_measurers: MutableMapping[keras.Model, dict[Hashable, Measurer]] = weakref.WeakKeyDictionary()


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
) -> list[Element]:
    """Return a tensor of shape (batch, *variable.shape) for each of `variables`, by default the trainable ones.

    Row i is the gradient of the loss on example i alone, with its weight and its activity penalties but without
    weight penalties. `loss` is anything that `compile` takes. `method` is `auto`, `rules`, `vectorized` or `loop`;
    one that cannot apply falls back with a warning. The work is done in chunks of about `memory_limit` bytes, which
    does not count the result. Raises `DsourceError` if the model mixes examples.
    """
    data = x, y, sample_weight
    return _measurer(model, loss, data, method, variables, training, memory_limit).gradients(data)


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
) -> Element:
    """Return the L2 norm of each example's gradient over all of `variables`: shape (batch,).

    Takes the arguments of `per_example_gradients`, and avoids building the gradients where a rule can.
    """
    data = x, y, sample_weight
    return _measurer(model, loss, data, method, variables, training, memory_limit).norms(data)


def _measurer(
    model: keras.Model,
    loss: LossArgument,
    data: Element,
    method: str,
    variables: Sequence[keras.Variable] | None,
    training: bool,
    memory_limit: int,
) -> Measurer:
    """Return the model's measurer for these settings, planned for `data`. It is kept for later calls."""
    require_backend("Computing per-example gradients")
    check_options(method, memory_limit)
    if not isinstance(model, keras.Layer):
        raise DsourceError(f"The model must be a keras.Model, not a {keras_compat.type_name(model)}.")
    if model not in _measurers and not all(layer.built for layer in all_layers(model)):
        build_network(model, data, training=training)
    kept, chosen = _measurers.setdefault(model, {}), _chosen_variables(model, variables)
    key = (  # `rules` has the plan of `auto`, and differs only by its warning.
        (method.replace("rules", "auto"), training, memory_limit),
        (nest.outline(loss), *map(_loss_identity, nest.flatten(loss))),
        tuple(map(id, chosen)),
        tuple((id(layer), layer.trainable, layer.dtype_policy.name) for layer in all_layers(model)),
    )
    if key not in kept:
        compiled = CompiledLoss(loss, output_names=getattr(model, "output_names", None))
        proxy = weakref.proxy(model)  # The measurer must not keep the model alive.
        kept[key] = Measurer(proxy, compiled, chosen, training=training, method=method, memory_limit=memory_limit)
        if len(kept) > _SETTINGS_PER_MODEL:
            del kept[next(iter(kept))]
    warn_of_fallback(kept[key].plan(data), method, stacklevel=3)
    return kept[key]


def _chosen_variables(model: keras.Model, variables: Sequence[keras.Variable] | None) -> list[keras.Variable]:
    if variables is None:
        return model.trainable_variables
    known = {id(alias): own for own in model.weights for alias in (own, own.value)}
    for variable in variables:
        if id(variable) not in known or not keras.backend.is_float_dtype(known[id(variable)].dtype):
            name = getattr(variable, "path", type(variable).__name__)
            raise DsourceError(f"{name} is not a floating-point weight of {model.name!r}. Choose from model.weights.")
    return [known[id(variable)] for variable in variables]


def _loss_identity(loss: LossArgument) -> Hashable:
    """Return a key that Keras' own losses with equal settings share, so that one made for each call costs nothing."""
    parts = (type(loss), getattr(loss, "fn", None))
    if isinstance(loss, keras.Loss) and all(getattr(part, "__module__", "").startswith("keras.") for part in parts):
        with contextlib.suppress(TypeError):  # A setting is an array or a tensor.
            return id(type(loss)), json.dumps(loss.get_config())
    return loss if isinstance(loss, Hashable) else id(loss)
