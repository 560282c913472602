"""Which layers and losses treat each example apart from the rest of its batch."""

import contextlib
from collections.abc import Callable, Collection, Iterator, Sequence

import keras
from keras import losses

from dsource import keras_compat, nest
from dsource.errors import DsourceError
from dsource.keras_compat import CompiledLoss, LossArgument
from dsource.models.step.stand_ins import standing_in
from dsource.nest import Element

# A layer, with its inputs and its outputs.
LayerCall = tuple[keras.Layer, Element, Element]

_LISTED = 5
# Keras' losses that treat each row on its own, unless their `axis` is the batch's.
_ROW_WISE = (
    losses.binary_crossentropy,
    losses.binary_focal_crossentropy,
    losses.categorical_crossentropy,
    losses.categorical_focal_crossentropy,
    losses.categorical_hinge,
    losses.cosine_similarity,
    losses.huber,
    losses.kl_divergence,
    losses.log_cosh,
    losses.mean_absolute_error,
    losses.mean_absolute_percentage_error,
    losses.mean_squared_error,
    losses.mean_squared_logarithmic_error,
    losses.poisson,
    losses.sparse_categorical_crossentropy,
)


def runs_in_python(loss: LossArgument) -> bool:
    return any(getattr(part, "runs_in_python", False) for part in nest.flatten(loss))


def is_row_wise(loss: keras.Loss, output_rank: int) -> bool:
    """Return whether one call of the loss on a batch is known to give each example's own values."""
    if runs_in_python(loss):
        return True
    function, options = keras_compat.builtin_loss_function(loss)
    is_known = any(function is known for known in _ROW_WISE)
    return is_known and output_rank > 1 and options.get("axis", -1) % output_rank != 0


def on_each_example(compiled: CompiledLoss) -> CompiledLoss:
    """Return the loss with each Python part called on one example at a time, so that it cannot read the batch."""

    def replaced(part: LossArgument) -> LossArgument:
        if not runs_in_python(part) or not isinstance(part, keras.Loss):
            return part
        methods = (getattr(type(part), name, None) for name in ("call", "checked_gradient"))
        if all(getattr(method, "__module__", "").startswith("dsource.") for method in methods):
            return part._on_each_example()
        # A class of the user's could read the batch anywhere, so it gets what any unknown loss gets.
        return with_attributes(part, runs_in_python=False)

    if not runs_in_python(compiled.loss):
        return compiled
    return compiled._replace(loss=keras.tree.map_structure(replaced, compiled.loss))


def with_attributes(loss: keras.Loss, **changes: object) -> keras.Loss:
    """Return a shallow copy with these attributes. `copy.copy` would save and load the loss."""
    changed = object.__new__(type(loss))
    changed.__dict__ = vars(loss) | changes
    return changed


def refuse_stateful(model: keras.Model) -> None:
    recurrent = [layer for layer in keras_compat.all_layers(model) if isinstance(layer, keras.layers.RNN)]
    _refuse(
        [layer for layer in recurrent if layer.stateful],
        "carries each row's state from batch to batch. Set stateful=False and pass initial_state.",
    )


def refuse_batch_statistics(model: keras.Model, data_updated_layers: Collection[str]) -> None:
    updated = [layer for layer in keras_compat.all_layers(model) if layer.name in data_updated_layers]
    _refuse(
        [layer for layer in updated if isinstance(layer, keras.layers.BatchNormalization) and layer.trainable],
        "normalizes by the whole batch in training.",
        "\nCall network = dsource.models.without_batch_statistics(network). It freezes such layers if they are "
        "pretrained, as trainable=False does, and else replaces them with GroupNormalization.",
    )


@contextlib.contextmanager
def recording_layer_calls(model: keras.Model, is_eager: Callable[[Element], bool]) -> Iterator[list[LayerCall]]:
    """Yield a list that gets each call of the model's layers whose arrays are `is_eager`, in the order of finishing."""
    calls: list[LayerCall] = []

    def record(layer: keras.Layer, call: Callable[..., Element], *args: object, **kwargs: object) -> Element:
        outputs = call(*args, **kwargs)
        if is_eager((args, kwargs, outputs)):
            calls.append((layer, (args, kwargs), outputs))
        return outputs

    with contextlib.ExitStack() as restore:
        for layer in keras_compat.all_layers(model)[1:]:
            restore.enter_context(standing_in(layer, "call", record))
        yield calls


def refuse_mixing_layer(layer: keras.Layer) -> None:
    _refuse(
        [layer],
        "makes an example's output depend on the rest of its batch. "
        "Leave axis 0 out of what it reduces; to normalize, use GroupNormalization or LayerNormalization.",
    )


def _refuse(layers: Sequence[keras.Layer], problem: str, fix: str = "") -> None:
    if layers:
        lines = "".join(f"\n- {layer.name!r} ({type(layer).__name__}) {problem}" for layer in layers[:_LISTED])
        if len(layers) > _LISTED:
            lines += f"\n- and {len(layers) - _LISTED} more"
        raise DsourceError(f"Per-example gradients are undefined where examples affect each other:{lines}{fix}")
