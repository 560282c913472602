"""What `compile` was given, and building a model without running it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

from dsource.keras_compat.layers import all_layers
from dsource.keras_compat.missing import MissingPartError, private_parts
from dsource.nest import Batch, Element

if TYPE_CHECKING:
    import keras

# What `compile` takes as `loss`: a name, a function or a `keras.Loss`, or a nest of them.
LossArgument: TypeAlias = Any
Config: TypeAlias = dict[str, Any]


class CompiledLoss(NamedTuple):
    """A loss as `compile` was given it."""

    loss: LossArgument
    weights: Element = None
    output_names: Sequence[str] | None = None


@private_parts()
def compiled_loss(model: keras.Model) -> CompiledLoss | None:
    if getattr(model, "loss", None) is None:
        return None
    loss = model._compile_loss
    return CompiledLoss(loss._user_loss, loss._user_loss_weights, loss.output_names)


@private_parts()
def compile_arguments(model: keras.Model) -> Config:
    """Return the arguments of the last `compile` as objects. `get_compile_config` would lose unregistered ones."""
    return {**model._compile_config.config, "optimizer": model.optimizer}


@private_parts()
def require_compiled(model: keras.Model, method_name: str) -> None:
    model._assert_compile_called(method_name)


@private_parts()
def track_losses(model: keras.Model, total: Element, of_outputs: Sequence[Element], weights: Element = None) -> None:
    """Add to the logged `loss`, and to each output's own loss if there are several."""
    model._loss_tracker.update_state(total, weights)
    if of_outputs:
        for metric, values in zip(model._compile_loss.metrics, of_outputs, strict=True):
            metric.update_state(values, weights)


@private_parts()
def has_compiled_metrics(model: keras.Model) -> bool:
    return model._compile_metrics is not None


@private_parts()
def builtin_loss_function(loss: keras.Loss) -> tuple[object, Config]:
    """Return the function that one of Keras' own loss classes calls, and its options. Other losses give None."""
    from keras.src.losses.losses import LossFunctionWrapper

    if isinstance(loss, LossFunctionWrapper) and type(loss).__module__.startswith("keras."):
        return loss.fn, loss._fn_kwargs
    return None, {}


@private_parts()
def reduce_loss(loss: keras.Loss, values: Element, sample_weight: Element, mask: Element) -> Element:
    """Mask, weight and reduce the values as `loss` would its own."""
    from keras.src.losses.loss import reduce_weighted_values

    return reduce_weighted_values(values, sample_weight, mask, loss.reduction, loss.dtype)


@private_parts()
def pair_losses(
    compiled: CompiledLoss,
    evaluate: Callable[[keras.Loss, Element, Element, Element], Element],
    build_scope: Callable[[], AbstractContextManager[object]],
) -> Callable[[Element, Element, Element], tuple[Element, list[Element]]]:
    """Return a function from labels, outputs and weights to the total loss and each output's part of it.

    Keras pairs each loss with its labels, output and weights, and `evaluate` takes the place of calling it.
    """
    import keras
    from keras.src.trainers.compile_utils import CompileLoss

    class Paired(CompileLoss):
        def build(self, y_true: Element, y_pred: Element) -> None:
            with build_scope():
                super().build(y_true, y_pred)
            self._flat_losses: list[Any] = [
                paired._replace(loss=functools.partial(self._part, paired.loss)) for paired in self._flat_losses
            ]

        @property
        def metrics(self) -> list[None]:
            return [None] * len(self._flat_losses)

        def _part(self, loss: keras.Loss, y: Element, output: Element, weight: Element) -> Element:
            self.parts.append(keras.ops.cast(evaluate(loss, y, output, weight), self.dtype))
            return self.parts[-1]

        def _call_loss(self, loss: Callable[..., Element], *arguments: Element) -> Element:
            return loss(*arguments[:3])  # Later versions of Keras would turn a DsourceError into their own.

        def total_and_parts(self, y: Element, outputs: Element, weights: Element) -> tuple[Element, list[Element]]:
            self.parts: list[Element] = []
            with private_parts():
                total = self(y, outputs, weights)
            if total is not None and not self.parts:
                # The total would be the batch's loss, and every example's gradient wrong.
                raise MissingPartError("the list of a compiled model's losses")
            return total, self.parts

    return Paired(compiled.loss, compiled.weights, output_names=compiled.output_names).total_and_parts


@private_parts()
def is_ready_to_train(model: keras.Model) -> bool:
    """Return whether the layers, loss, metrics and optimizer are all built."""
    parts = [*all_layers(model), model._compile_metrics, model._compile_loss, model.optimizer]
    return all(part.built for part in parts if part is not None)


@private_parts()
def build_for_training(model: keras.Model, batch: Batch) -> None:
    """Build the layers, loss, metrics and optimizer from the shapes of a batch, without running it."""
    model._symbolic_build(data_batch=batch)


@private_parts()
def build_layers(model: keras.Layer, inputs: Element, *, training: bool) -> None:
    """Create the model's variables from a nest of `KerasTensor`s, without running it."""
    from keras.src.backend import compute_output_spec

    compute_output_spec(model, inputs, training=training)
