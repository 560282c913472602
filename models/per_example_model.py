"""A Keras model that trains on clipped per-example gradients."""

import math
import numbers
from typing import Any

import keras
import tensorflow as tf

from dsource.errors import DsourceError
from dsource.models.engine import replicas, sums
from dsource.models.engine.batches import as_batch, count
from dsource.models.engine.clipping import Clipping, Report
from dsource.models.engine.core import Engine
from dsource.models.engine.network import draw_seeds
from dsource.models.engine.planning import Choice
from dsource.models.engine.wrapper import Wrapper
from dsource.models.methods import MEMORY_LIMIT, check_options, require_tensorflow
from dsource.models.rules.forms import Size


@keras.saving.register_keras_serializable(package="dsource")
class PerExampleModel(Wrapper):
    """Trains `network` on the mean, not the sum, of its examples' gradients, each clipped to L2 norm `clip_norm`.

    With `microbatches`, each batch is split into that many runs of examples, and their mean gradients are clipped
    instead. Sample weights and activity penalties are inside the clip; weight penalties are added after it.
    The logs gain `gradient_norm` (the mean before clipping) and `clipped_share`.

    `method` and `memory_limit` are as for `per_example_gradients`.
    """

    _drops_non_finite = False
    """Whether an example whose gradient is not finite contributes zero."""
    _weighs_microbatches_by_size = True
    """Whether a microbatch's clipped mean counts once for each of its examples, or once in all."""

    def __init__(
        self,
        network: keras.Model,
        *,
        clip_norm: float | None = None,
        microbatches: int | None = None,
        method: str = "auto",
        memory_limit: int = MEMORY_LIMIT,
        **kwargs: Any,
    ) -> None:
        require_tensorflow(type(self).__name__)
        check_options(method, memory_limit)
        if clip_norm is not None and not (isinstance(clip_norm, numbers.Real) and 0 < clip_norm < math.inf):
            raise DsourceError(f"clip_norm is a positive number, or None for no clipping, not {clip_norm!r}.")
        if microbatches is not None and not (isinstance(microbatches, numbers.Integral) and microbatches > 0):
            raise DsourceError(
                f"microbatches is a positive whole number, or None to clip each example, not {microbatches!r}."
            )
        super().__init__(network, ["gradient_norm"] + ["clipped_share"] * (clip_norm is not None), **kwargs)
        self.clip_norm = None if clip_norm is None else float(clip_norm)
        self.microbatches = None if microbatches is None else int(microbatches)
        self.method, self.memory_limit = method, memory_limit

    def gradient_plan(self, x: Any = None, y: Any = None) -> list[Choice]:
        """The method for each trainable variable and the reason for it, as `(variable, method, reason)` tuples.

        It is the plan for the batch `x, y`, or without one, the plan that training last used.
        """
        if x is not None:
            return list(self._engine((x, y)).plan.choices)
        if self._planning.latest is None:
            raise DsourceError("There is no plan yet. Pass a batch, as in gradient_plan(x, y), or call fit first.")
        return list(self._planning.latest.plan.choices)

    @tf.autograph.experimental.do_not_convert
    def train_step(self, data: Any) -> dict[str, Any]:
        engine = self._engine(data)
        batch = as_batch(*keras.utils.unpack_x_y_sample_weight(data))
        before, total = replicas.place_in_global_batch(count(batch))
        ids = None
        if self.microbatches:
            ids = self._microbatch_ids(before + tf.range(count(batch)), total)
            batch, ids = replicas.with_whole_microbatches(batch, ids)

        variables = engine.network.variables
        loss_scale = tf.cast(self.optimizer.scale_loss(tf.constant(1.0)), tf.float32)
        # Each example is scaled as it is in a plain step, so 16-bit gradients overflow no sooner than they do there.
        factor = loss_scale / tf.cast(self._denominator(total), tf.float32)
        scaling = isinstance(self.optimizer, keras.optimizers.LossScaleOptimizer) or self.optimizer.loss_scale_factor
        noisy = type(self)._add_noise is not PerExampleModel._add_noise
        gradients, report = engine.clipped_sum(
            batch._replace(seeds=self._example_seeds(count(batch))) if engine.facts.random else batch,
            Clipping(self.clip_norm, self._drops_non_finite, self._weighs_microbatches_by_size),
            ids=ids,
            scale=factor if scaling else 1.0,
            factor=1.0 if noisy else factor,
        )
        if noisy:
            gradients = replicas.once_across_replicas(self._add_noise, gradients, variables)
            gradients = [sums.scaled(gradient, factor) for gradient in gradients]
        if engine.facts.updates_state:
            self._update_state(batch.x)
        gradients, penalty = _with_weight_penalties(gradients, variables, loss_scale / replicas.replica_count())
        self._apply(gradients, variables)
        self._track(report, penalty)
        return self.compute_metrics(batch.x, batch.y, report.prediction.outputs(), sample_weight=batch.weight)

    def _example_seeds(self, examples: Size) -> tf.Tensor:
        """Shape (examples, 2), int64 in [0, 2**31). All of the network's random draws follow from them."""
        return draw_seeds(self.network, examples)

    def _update_state(self, x: Any) -> None:
        """The engine's passes change no state, so layers such as SpectralNormalization get an ordinary call."""
        self.network(x, training=True)

    def _microbatch_ids(self, positions: tf.Tensor, total: Size) -> tf.Tensor:
        """A microbatch for each of this replica's examples, given their places in the global batch."""
        return tf.cast(tf.cast(positions, tf.int64) * self.microbatches // tf.cast(total, tf.int64), tf.int32)

    def _add_noise(self, totals: list[sums.Sum]) -> list[sums.Sum]:
        """Gets the sums of clipped gradients, without loss scaling. It counts once, however many replicas there are."""
        return totals

    def _denominator(self, total: Size) -> Any:
        """What the sum is divided by, given the number of examples on all replicas."""
        return tf.maximum(total, 1)

    def _track(self, report: Report, penalty: tf.Tensor | None) -> None:
        total, *parts = report.losses
        self._loss_tracker.update_state(total if penalty is None else total + tf.cast(penalty, total.dtype))
        for metric, part in zip(self._compile_loss.metrics if parts else [], parts, strict=True):
            metric.update_state(part)
        self._gradient_metrics[0].update_state(report.norms)
        if self.clip_norm is not None:
            self._gradient_metrics[1].update_state(report.norms > self.clip_norm)

    def _engine(self, data: Any) -> Engine:
        return self._planned(data, self.method, self.memory_limit)

    def get_config(self) -> dict[str, Any]:
        options = ("clip_norm", "microbatches", "method", "memory_limit")
        return {**super().get_config(), **{name: getattr(self, name) for name in options}}


def _with_weight_penalties(
    gradients: list[sums.Sum], variables: Any, scale: tf.Tensor
) -> tuple[list[sums.Sum], tf.Tensor | None]:
    gradients, penalties = list(gradients), []
    for number, variable in enumerate(variables):
        if variable.regularizer is None:
            continue
        with tf.GradientTape() as tape:
            penalty = tf.reduce_sum(variable.regularizer(variable))
        penalties.append(tf.cast(penalty, tf.float32))
        if (gradient := tape.gradient(penalty, variable.value)) is not None:
            gradients[number] = sums.dense(gradients[number], variable) + sums.scaled(gradient, scale)
    return gradients, tf.add_n(penalties) if penalties else None
