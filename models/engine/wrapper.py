"""The Keras plumbing of a model that wraps a network and trains it through an engine."""

import contextlib
import warnings
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, Self

import keras
import tensorflow as tf

from dsource.errors import DsourceError
from dsource.models.engine import replicas
from dsource.models.engine.batches import as_batch, each, specs
from dsource.models.engine.core import Engine
from dsource.models.engine.isolation import building
from dsource.models.engine.network import Network
from dsource.models.engine.objective import keras_objective, runs_in_python
from dsource.models.engine.planning import fallback_warning
from dsource.models.engine.sums import Sum


class _Planning:
    """Kept in a plain object, which Keras neither tracks nor saves."""

    def __init__(self, metric_names: Sequence[str]) -> None:
        self.metrics = [keras.metrics.Mean(name=name) for name in metric_names]
        self.evaluating = False
        self.engines: dict[Hashable, Engine] = {}
        self.latest: Engine | None = None


class Wrapper(keras.Model):
    def __init__(self, network: keras.Model, metric_names: Sequence[str], **kwargs: Any) -> None:
        if not isinstance(network, keras.Layer):
            raise DsourceError(f"The network must be a keras.Model, not a {type(network).__name__}.")
        # `compile` reads the policy to decide on loss scaling. Inputs are the network's to cast.
        super().__init__(**{"dtype": network.dtype_policy, **kwargs, "autocast": False})
        self._convert_input_args = False
        self._allow_non_tensor_positional_args = True
        self.supports_masking = True
        self.network = network
        self._planning = _Planning(metric_names)
        self.built = network.built

    @property
    def output_names(self) -> Any:
        return getattr(self.network, "output_names", None)

    def build(self, input_shape: Any) -> None:
        """The network builds itself when it is called."""

    def call(self, inputs: Any, training: bool | None = None) -> Any:
        return self.network(inputs, training=training)

    def compute_mask(self, inputs: Any, previous_mask: Any) -> None:
        """The network has set its outputs' masks."""

    def compile(self, *args: Any, **kwargs: Any) -> None:
        for model in (self, self.network):
            if isinstance(model, keras.Model) and type(model).compute_loss is not keras.Model.compute_loss:
                raise DsourceError(
                    f"{type(model).__name__} overrides compute_loss, which reduces over the whole batch. "
                    "Pass the loss to compile, and use add_loss in a layer for further terms."
                )
        super().compile(*args, **kwargs)
        self._planning.engines.clear()
        if any(getattr(loss, "reduction", "") in ("sum", "none", None) for loss in tf.nest.flatten(self.loss)):
            warnings.warn(
                "The loss does not average over the batch, but the update is the mean of the examples' gradients. "
                "Multiply the learning rate by the batch size to take the steps that plain Keras would.",
                stacklevel=2,
            )

    def get_compile_config(self) -> dict[str, Any]:
        config = super().get_compile_config()
        if config and self.optimizer is not None and self.optimizer is getattr(self.network, "optimizer", None):
            # Keras saves a shared optimizer's state once, as the network's, but would load two optimizers.
            config["optimizer"]["shared_with_network"] = True
        return config

    def compile_from_config(self, config: dict[str, Any]) -> None:
        """Keras would skip this for a class that overrides `compile`."""
        self.built = self.network.built  # Loading builds the network only after this model is made.
        options = keras.saving.deserialize_keras_object(config)
        if isinstance(saved := config.get("optimizer"), dict) and saved.get("shared_with_network"):
            options["optimizer"] = getattr(self.network, "optimizer", None) or options["optimizer"]
        self.compile(**options)
        if self.optimizer is not None and self.built and not self.optimizer.built:
            self.optimizer.build(self.trainable_variables)

    @property
    def _gradient_metrics(self) -> list[keras.Metric]:
        return self._planning.metrics

    @property
    def metrics(self) -> list[keras.Metric]:
        return super().metrics + ([] if self._planning.evaluating else self._gradient_metrics)

    def evaluate(self, *args: Any, **kwargs: Any) -> Any:
        with self._evaluating():
            return super().evaluate(*args, **kwargs)

    def test_on_batch(self, *args: Any, **kwargs: Any) -> Any:
        with self._evaluating():
            return super().test_on_batch(*args, **kwargs)

    @contextlib.contextmanager
    def _evaluating(self) -> Iterator[None]:
        self._planning.evaluating = True
        try:
            yield
        finally:
            self._planning.evaluating = False

    def _planned(self, data: Any, method: str, memory_limit: int) -> Engine:
        if not self.compiled:
            raise DsourceError("Call compile first: the plan depends on the loss.")
        batch = as_batch(*keras.utils.unpack_x_y_sample_weight(data))
        spec = specs(batch)
        if any(self._get_unbuilt_components()):
            with building():
                self._symbolic_build(data_batch=specs(batch, 1)[:3])
        variables = self.trainable_variables
        key = (repr(spec), method, memory_limit, self.jit_compile, *map(id, variables))
        if key not in self._planning.engines:
            loss = self._compile_loss
            arguments = (loss._user_loss, loss._user_loss_weights, loss.output_names) if loss else (None, None, None)
            engine = self._planning.engines[key] = Engine(
                Network(self.network, variables, training=True),
                keras_objective(*arguments),
                spec,
                each(lambda tensor: tensor.shape, batch.x),
                method=method,
                memory_limit=memory_limit,
                python_loss=runs_in_python(self.loss),
                jit_compile=self.jit_compile,
            )
            if warning := fallback_warning(engine.plan, method):
                warnings.warn(warning, stacklevel=2)
        self._planning.latest = self._planning.engines[key]
        return self._planning.latest

    def _apply(self, gradients: list[Sum], variables: Sequence[keras.Variable]) -> None:
        def update(gradients: list[Sum]) -> None:
            self.optimizer.apply(gradients, variables)

        if not variables:
            warnings.warn("The model does not have any trainable weights.", stacklevel=2)
        else:
            (tf.function(update, jit_compile=True, autograph=False) if self.jit_compile else update)(gradients)

    def _make_function(self, step_function: Callable[[Any], Any]) -> Any:
        """XLA compiles a train step's parts and not the whole, since chunks and Python losses lie between them."""
        jit_compile, python_loss = self.jit_compile, runs_in_python(self.loss)

        def step(data: Any) -> Any:
            logs = step_function(data)
            # Across workers Keras averages the logs along axis 0, which a scalar does not have.
            return each(lambda value: value[None], logs) if replicas.spans_workers(self.distribute_strategy) else logs

        self._jit_compile = jit_compile and step_function != self.train_step and not python_loss
        try:
            return super()._make_function(step)
        finally:
            self._jit_compile = jit_compile

    def _maybe_symbolic_build(self, iterator: Any = None, data_batch: Any = None) -> None:
        """Keras averages the replicas' first batches to learn their shapes, which fails for uneven or remote ones."""
        if self._distribute_strategy is None:
            return
        if iterator is not None:
            data_batch = each(
                lambda spec: getattr(spec, "_value_specs", [spec])[0], iterator._distributed_dataset.element_spec
            )
        with self.distribute_strategy.scope():
            self._symbolic_build(data_batch=specs(data_batch, 1))

    def export(self, *args: Any, **kwargs: Any) -> Any:
        return self.network.export(*args, **kwargs)

    def get_config(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "trainable": self.trainable,
            "network": keras.saving.serialize_keras_object(self.network),
        }

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> Self:
        network = keras.saving.deserialize_keras_object(config["network"], custom_objects)
        return cls(**{**config, "network": network})
