"""One update from one Poisson batch, traced once for every batch size."""

from typing import TYPE_CHECKING, Any

import tensorflow as tf

from dsource import nest
from dsource.models.privacy.sampling import PoissonSampler, batch_spec

if TYPE_CHECKING:
    from dsource.models.privacy.model import PrivateModel


class SampledStep:
    """Calling it takes a step. Whoever does so enters the step in the ledger first."""

    def __init__(self, model: "PrivateModel", sampler: PoissonSampler, key: tuple[Any, ...]) -> None:
        self.key = key
        self._model, self._batch_size = model, sampler.batch_size
        self._noise_multiplier = 0.0
        self._function = self._step
        if not model.run_eagerly:
            function = tf.function(self._step, autograph=False, reduce_retracing=True)
            function.get_concrete_function(batch_spec(sampler.examples.first))
            self._function = function

    def __call__(self, batch: Any, noise_multiplier: float) -> dict[str, Any]:
        self._noise_multiplier = noise_multiplier
        return self._function(batch)

    def _step(self, batch: Any) -> dict[str, Any]:
        strategy = self._model.distribute_strategy
        batch = nest.map_structure(_as_tensor, batch)
        if strategy.num_replicas_in_sync > 1:
            whole = batch
            batch = strategy.experimental_distribute_values_from_function(lambda replica: _share(whole, replica))
        logs = strategy.run(self._step_on_replica, args=(batch,))
        return {name: strategy.experimental_local_results(value)[0] for name, value in logs.items()}

    @tf.autograph.experimental.do_not_convert
    def _step_on_replica(self, batch: Any) -> dict[str, Any]:
        return self._model._noisy_step(batch, lambda: self._noise_multiplier, self._batch_size)


def _as_tensor(part: Any) -> Any:
    return part if tf.is_tensor(part) else tf.convert_to_tensor(part)


def _share(batch: Any, replica: Any) -> Any:
    """The one sample is split among the replicas, whose shares may be empty."""
    size = tf.shape(nest.flatten(batch)[0])[0]
    place, replicas = replica.replica_id_in_sync_group, replica.num_replicas_in_sync
    start, end = size * place // replicas, size * (place + 1) // replicas
    return nest.map_structure(lambda part: part[start:end], batch)
