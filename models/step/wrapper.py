"""The Keras model around a user's network: calling, compiling, logging and saving."""

import contextlib
import warnings
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, Self

import keras

from dsource import elements, keras_compat, nest
from dsource.errors import DsourceError
from dsource.keras_compat import CompiledLoss, Config, Logs, LossArgument
from dsource.models import keras_parts
from dsource.models.methods import Choice
from dsource.models.step import preprocessing
from dsource.models.step.independence import on_each_example
from dsource.models.step.recipe import Recipe
from dsource.nest import Element


class _Untracked:
    """State in a plain object, which Keras neither tracks nor saves."""

    def __init__(self, metric_names: Sequence[str]) -> None:
        self.metrics = [keras.metrics.Mean(name=name) for name in metric_names]
        self.is_evaluating = False
        self.engines: dict[Hashable, Any] = {}  # What the backend has planned since the last `compile`.
        self.losses: list[LossArgument] = []  # As the engines run them.
        self.latest_plan: Sequence[Choice] | None = None


class Wrapper(keras.Model):
    """A backend completes this class with `_plan_step` and `_take_step`."""

    _is_private = False
    _private_steps_use_xla = False

    def __init__(self, network: keras.Model, *, clips: bool, method: str, memory_limit: int, **kwargs: object) -> None:
        if not isinstance(network, keras.Layer):
            raise DsourceError(f"The network must be a keras.Model, not a {keras_compat.type_name(network)}.")
        _warn_of_own_steps(network, type(self).__name__)
        # `compile` reads the policy to decide on loss scaling. Inputs are the network's to cast.
        super().__init__(**{"dtype": network.dtype_policy, **kwargs, "autocast": False})
        keras_compat.pass_inputs_unchanged(self)
        self.supports_masking = True
        self.network, self.method, self.memory_limit = network, method, memory_limit
        self._untracked = _Untracked(["gradient_norm", "clipped_share"] if clips else ["gradient_norm"])
        self.built = network.built

    def _plan_step(self, data: Element, recipe: Recipe | None = None) -> object:
        """Plan for batches like `data` and set `latest_plan`. Refuse a network that a private recipe cannot take."""
        raise NotImplementedError

    def _take_step(self, data: Element, recipe: Recipe) -> Logs:
        """Update the weights from one batch, and return the logs."""
        raise NotImplementedError

    def _loss_for_engine(self) -> CompiledLoss:
        loss = keras_compat.compiled_loss(self) or CompiledLoss(None)
        if self._is_private:
            loss = on_each_example(loss)
        self._untracked.losses = nest.flatten(loss.loss)
        return loss

    def _track_norms(self, norms: Element, clip_norm: float | None, weights: Element = None) -> None:
        self._untracked.metrics[0].update_state(norms, weights)
        if clip_norm is not None:
            self._untracked.metrics[1].update_state(norms > clip_norm, weights)

    @property
    def output_names(self) -> Sequence[str] | None:
        return getattr(self.network, "output_names", None)

    def build(self, input_shape: Element) -> None:
        """Do nothing, since the network builds itself when it is called."""

    def call(self, inputs: Element, training: bool | None = None) -> Element:
        return self.network(inputs, training=training)

    def compute_mask(self, inputs: Element, previous_mask: Element) -> None:
        """Do nothing, since the network has set its outputs' masks."""

    def compile(self, *args: Any, **kwargs: Any) -> None:
        for model in (self, self.network):
            if isinstance(model, keras.Model) and type(model).compute_loss is not keras.Model.compute_loss:
                raise DsourceError(
                    f"{type(model).__name__} overrides compute_loss, which reduces over the whole batch. "
                    "Pass the loss to compile, and use add_loss in a layer for further terms."
                )
        super().compile(*args, **kwargs)
        self._untracked.engines.clear()
        if any(getattr(loss, "reduction", "") in ("sum", "none", None) for loss in nest.flatten(self.loss)):
            warnings.warn(
                "The loss does not average over the batch, but the update is the mean of the examples' gradients. "
                "Multiply the learning rate by the batch size to take the steps that plain Keras would.",
                stacklevel=2,
            )

    def get_compile_config(self) -> Config:
        config = super().get_compile_config()
        if config and self.optimizer is not None and self.optimizer is getattr(self.network, "optimizer", None):
            # Keras saves a shared optimizer's state once, as the network's, but would load two optimizers.
            config["optimizer"]["shared_with_network"] = True
        return config

    def compile_from_config(self, config: Config) -> None:
        """Compile as saved. Keras would skip this for a class that overrides `compile`."""
        self.built = self.network.built  # Loading builds the network only after this model is made.
        options = keras.saving.deserialize_keras_object(config)
        saved_optimizer = config.get("optimizer")
        if isinstance(saved_optimizer, dict) and saved_optimizer.get("shared_with_network"):
            options["optimizer"] = getattr(self.network, "optimizer", None) or options["optimizer"]
        self.compile(**options)
        if self.optimizer is not None and self.built and not self.optimizer.built:
            self.optimizer.build(self.trainable_variables)

    @property
    def metrics(self) -> list[keras.Metric]:
        if self._untracked.is_evaluating:
            return super().metrics
        return super().metrics + self._untracked.metrics

    def fit(
        self, x: Element = None, y: Element = None, batch_size: int | None = None, *args: Any, **kwargs: Any
    ) -> Any:
        if not preprocessing.has_preprocessor(self.network):
            return super().fit(x, y, batch_size, *args, **kwargs)
        data = x, y, kwargs.pop("sample_weight", None)
        if kwargs.get("validation_split") and kwargs.get("validation_data") is None:
            arrays = preprocessing.as_arrays(data)
            data, kwargs["validation_data"] = keras_compat.split_for_validation(arrays, kwargs.pop("validation_split"))
        batches = preprocessing.preprocessed_batches(
            self.network, data, batch_size, shuffle=kwargs.get("shuffle", True)
        )
        return self._fit_preprocessed(batches, None, None, *args, **kwargs)

    def _fit_preprocessed(self, *args: Any, **kwargs: Any) -> keras.callbacks.History:
        validation = kwargs.get("validation_data")
        if preprocessing.has_preprocessor(self.network) and validation is not None:
            data, size = elements.unpack(validation), kwargs.pop("validation_batch_size", None)
            kwargs["validation_data"] = preprocessing.preprocessed_batches(self.network, data, size)
        return super().fit(*args, **kwargs)

    def evaluate(
        self, x: Element = None, y: Element = None, batch_size: int | None = None, *args: Any, **kwargs: Any
    ) -> Element:
        if preprocessing.has_preprocessor(self.network) and not keras_parts.is_validation_in_fit(kwargs):
            data = x, y, kwargs.pop("sample_weight", None)
            x, y, batch_size = preprocessing.preprocessed_batches(self.network, data, batch_size), None, None
        with self._evaluating():
            return super().evaluate(x, y, batch_size, *args, **kwargs)

    def predict(self, x: Element, *args: Any, **kwargs: Any) -> Element:
        if preprocessing.has_preprocessor(self.network):
            return self.network.predict(x, *args, **kwargs)
        return super().predict(x, *args, **kwargs)

    def test_on_batch(self, *args: object, **kwargs: object) -> Element:
        with self._evaluating():
            return super().test_on_batch(*args, **kwargs)

    @contextlib.contextmanager
    def _evaluating(self) -> Iterator[None]:
        self._untracked.is_evaluating = True
        try:
            yield
        finally:
            self._untracked.is_evaluating = False

    def export(self, *args: object, **kwargs: object) -> object:
        return self.network.export(*args, **kwargs)

    def get_config(self) -> Config:
        network = keras.saving.serialize_keras_object(self.network)
        return {"name": self.name, "trainable": self.trainable, "network": network}

    @classmethod
    def from_config(cls, config: Config, custom_objects: Config | None = None) -> Self:
        network = keras.saving.deserialize_keras_object(config["network"], custom_objects)
        return cls(**{**config, "network": network})


def overrides(model: keras.Layer, base: type, method: str) -> bool:
    """Return whether the model's class, or the model itself, has replaced a method of `base`."""
    return method in vars(model) or getattr(type(model), method, None) not in (None, getattr(base, method))


def _warn_of_own_steps(network: keras.Layer, wrapper_name: str) -> None:
    dropped = [method for method in ("train_step", "test_step") if overrides(network, keras.Model, method)]
    if dropped:
        warnings.warn(
            f"{wrapper_name} does not use the {' or '.join(dropped)} of {type(network).__name__}. "
            "Put what that does to each example into the network's call or the loss.",
            stacklevel=4,
        )
