"""One update from one Poisson batch, traced once for every batch size."""

import math
from typing import TYPE_CHECKING, Any

import tensorflow as tf

from dsource import nest
from dsource.models.privacy import draws
from dsource.models.privacy.randomness import gaussian
from dsource.models.privacy.sampling import PoissonSampler, batch_spec

if TYPE_CHECKING:
    from dsource.models.privacy.model import PrivateModel

# Calling back from the graph lets the draw overlap the backward pass, but costs as much as drawing this many values.
_MOST_DRAWN_AHEAD = 2**18


class SampledStep:
    """Calling it takes a step. Whoever does so enters the step in the ledger first."""

    def __init__(self, model: "PrivateModel", sampler: PoissonSampler, key: tuple[Any, ...]) -> None:
        self.key = key
        # The graph holds the clipping norm, so the noise goes by this copy of it.
        self._model, self._batch_size, self._clip_norm = model, sampler.batch_size, model.clip_norm
        self._stddev = math.nan
        first = sampler.examples.first
        self._shapes = _example_shapes(first)
        # A network that is not built yet may have more weights to come.
        is_built = all(layer.built for layer in model.network._flatten_layers())
        size = sum(math.prod(variable.shape) for variable in model.trainable_variables) if is_built else 0
        self._drawn_ahead = size if size <= _MOST_DRAWN_AHEAD else 0
        self._function = self._concrete = self._step
        if not model.run_eagerly:
            function = self._function = tf.function(self._step, autograph=False, reduce_retracing=True)
            self._concrete = function.get_concrete_function(batch_spec(first), tf.TensorSpec([self._drawn_ahead]))

    def __call__(self, batch: Any, noise_multiplier: float) -> dict[str, Any]:
        self._stddev = self._clip_norm * noise_multiplier
        noise = gaussian(self._model._randomness.generator("noise"), self._drawn_ahead, self._stddev)
        # The concrete function saves a look-up. The other traces again if, say, sequences are of another length.
        function = self._concrete if _example_shapes(batch) == self._shapes else self._function
        return function(nest.map_structure(tf.constant, batch), tf.constant(noise))

    def _step(self, batch: Any, drawn: tf.Tensor) -> dict[str, Any]:
        model, strategy = self._model, self._model.distribute_strategy

        def noise(shapes: draws.Shapes) -> list[tf.Tensor]:
            if self._drawn_ahead:
                return draws.split(drawn, shapes)
            return draws.noise_like(model._randomness, shapes, lambda: self._stddev)

        @tf.autograph.experimental.do_not_convert
        def on_replica(share: Any) -> dict[str, Any]:
            return model._noisy_step(share, noise, self._batch_size)

        shares = batch
        if strategy.num_replicas_in_sync > 1:
            shares = strategy.experimental_distribute_values_from_function(lambda replica: _share(batch, replica))
        logs = strategy.run(on_replica, args=(shares,))
        return {name: strategy.experimental_local_results(value)[0] for name, value in logs.items()}


def _example_shapes(batch: Any) -> list[Any]:
    return [(part.shape[1:], part.dtype) for part in nest.flatten(batch)]


def _share(batch: Any, replica: Any) -> Any:
    """The one sample is split among the replicas, whose shares may be empty."""
    size = tf.shape(nest.flatten(batch)[0])[0]
    place, replicas = replica.replica_id_in_sync_group, replica.num_replicas_in_sync
    start, end = size * place // replicas, size * (place + 1) // replicas
    return nest.map_structure(lambda part: part[start:end], batch)
