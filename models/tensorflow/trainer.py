"""A train step that follows a recipe, with the same result on several replicas as on one."""

import contextlib
import functools
import warnings

import keras
import tensorflow as tf

from dsource import keras_compat
from dsource.errors import DsourceError
from dsource.keras_compat import Logs, StepFunction
from dsource.models.methods import warn_of_fallback
from dsource.models.step.independence import runs_in_python
from dsource.models.step.noise import Grid
from dsource.models.step.recipe import PrivateRecipe, Recipe
from dsource.models.step.uneven import Grouped, masks_padding
from dsource.models.step.wrapper import Wrapper
from dsource.models.tensorflow import batches, draws
from dsource.models.tensorflow.batches import Batch, Size, as_batch, map_leaves, row_count, specs_of
from dsource.models.tensorflow.chunks import Sum, dense_sum, scale_sums
from dsource.models.tensorflow.engine import Engine
from dsource.models.tensorflow.graphs import build_scope, runs_on_eigen
from dsource.models.tensorflow.kernels import gains_from_onednn
from dsource.models.tensorflow.network import Network, Prediction
from dsource.models.tensorflow.precision import full_float32
from dsource.nest import Element


class Trainer(keras_compat.TensorFlowTrainerHooks, Wrapper):
    @tf.autograph.experimental.do_not_convert
    def _plan_step(self, data: Element, recipe: Recipe | None = None) -> Engine:
        if not self.compiled:
            raise DsourceError("Call compile first: the plan depends on the loss.")
        batch = as_batch(data)
        if not keras_compat.is_ready_to_train(self):
            with build_scope():
                keras_compat.build_for_training(self, specs_of(batch, 1)[:3])
        spec, variables, engines = batches.signature_of(batch), self.trainable_variables, self._untracked.engines
        options = {"method": self.method, "memory_limit": self.memory_limit, "jit_compile": self.jit_compile}
        key = (repr(spec), *options.values(), *map(id, variables))
        if key not in engines:
            loss = self._loss_for_engine()
            network = Network(self.network, variables, training=True, is_private=self._is_private)
            engines[key] = Engine(network, loss, spec, batch, **options)
            warn_of_fallback(engines[key].plan.choices, self.method, stacklevel=2)
        self._untracked.latest_plan = engines[key].plan.choices
        if isinstance(recipe, PrivateRecipe):
            recipe.check_network(variables, engines[key].traits.data_updated_layers)
        return engines[key]

    @tf.autograph.experimental.do_not_convert
    @full_float32()  # For a step that is called eagerly. Around a graph, whoever runs it does this.
    def _take_step(
        self, data: Element, recipe: Recipe, drawn_noise: draws.Noise | None = None, at_most: int | None = None
    ) -> Logs:
        """Take a step. `drawn_noise` is a private step's noise, if the caller has drawn it.

        `at_most` promises a private batch that is neither empty nor, with its fillers, any larger.
        """
        ids = None
        if isinstance(data, Grouped):
            data, ids = data
        given = as_batch(data)
        batch = self._padded(given, recipe)
        is_padded = batch is not given
        engine = self._plan_step(batch, recipe)
        if batch.sizes is not None and masks_padding(self.network, batch.sizes):
            batch = batch._replace(sizes=None)
        first_position, examples = _place_in_global_batch(row_count(batch))
        if recipe.microbatches:
            if isinstance(recipe, PrivateRecipe):
                ids = draws.microbatch_ids(recipe.draws, row_count(batch), recipe.microbatches)
            else:
                positions = tf.cast(first_position + tf.range(row_count(batch)), tf.int64)
                ids = tf.cast(positions * recipe.microbatches // tf.cast(examples, tf.int64), tf.int32)
        if ids is not None:
            batch, ids = _with_whole_microbatches(batch, ids)

        variables = engine.network.variables
        loss_scale = tf.cast(self.optimizer.scale_loss(tf.constant(1.0)), tf.float32)
        factor = loss_scale / tf.cast(recipe.denominator or tf.maximum(examples, 1), tf.float32)
        scale = 1.0
        if isinstance(self.optimizer, keras.optimizers.LossScaleOptimizer) or self.optimizer.loss_scale_factor:
            scale = factor  # As in a plain step, so that 16-bit gradients overflow no sooner than they do there.

        def measure(rows: Batch, prediction: Prediction) -> None:
            # An empty batch runs as one blank example, which is none to measure.
            rows, prediction = batches.slice_rows((batches.cut_to_largest(rows), prediction), 0, row_count(batch))
            self.compute_metrics(rows.x, rows.y, prediction.outputs(), sample_weight=rows.weight)

        if isinstance(recipe, PrivateRecipe):
            seeded = engine.seeded(batch, functools.partial(draws.example_seeds, recipe.draws))
            totals, report = engine.clipped_sum(seeded, recipe.clipping, ids, scale, at_most=at_most, measure=measure)
            gradients = _add_noise_once(totals, variables, recipe, drawn_noise, factor)
            x_for_state = batches.blank_rows(batch.x, 1)  # Not even the batch's size may reach the state.
        else:
            seeded = engine.seeded(batch)
            gradients, report = engine.clipped_sum(seeded, recipe.clipping, ids, scale, factor, measure=measure)
            x_for_state = batch.x
        if engine.traits.updates_state:
            # The engine's passes change no state, so layers such as SpectralNormalization get an ordinary call.
            with keras_compat.without_cudnn(self.network):
                self.network(x_for_state, training=True)
        gradients, penalty = _add_weight_penalties(gradients, variables, loss_scale / _replica_count())
        self._apply(gradients, variables)

        if is_padded:
            report = batches.slice_rows(report, 0, row_count(given))
        loss, *losses_of_outputs = report.losses
        if penalty is not None:
            loss += tf.cast(penalty, loss.dtype)
        keras_compat.track_losses(self, loss, losses_of_outputs)
        self._track_norms(report.norms, recipe.clip_norm)
        return self.get_metrics_result()

    def _brings_kernels(self, batch: Element, recipe: Recipe) -> bool:
        return gains_from_onednn(self._plan_step(batch, recipe).traits.op_types)

    def _padded(self, batch: Batch, recipe: Recipe) -> Batch:
        """Add fillers that the sum leaves out, where kernels are generated or tuned for each new shape."""
        is_distributed = self.distribute_strategy.num_replicas_in_sync > 1
        if not recipe.size_multiple or is_distributed or batch.sizes is not None or runs_in_python(self.loss):
            return batch
        if runs_on_eigen() and not self.jit_compile and not self._brings_kernels(batch, recipe):
            return batch
        size = row_count(batch)
        rows = tf.range(size + -size % recipe.size_multiple)
        # Copies of the last example, since a vocabulary or a loss may refuse zeros. An empty batch gets none.
        return batches.gather_rows(batch, tf.minimum(rows, size - 1))._replace(counted=rows < size)

    def _apply(self, gradients: list[Sum], variables: list[keras.Variable]) -> None:
        def update(gradients: list[Sum]) -> None:
            self.optimizer.apply(gradients, variables)

        if not variables:
            warnings.warn("The model does not have any trainable weights.", stacklevel=2)
        elif self.jit_compile:
            tf.function(update, jit_compile=True, autograph=False)(gradients)
        else:
            update(gradients)

    def _adapt_step(self, step: StepFunction) -> tuple[StepFunction, bool]:
        def adapted(data: Element) -> Logs:
            logs, strategy = step(data), self.distribute_strategy
            is_multi_worker = isinstance(strategy, tf.distribute.MultiWorkerMirroredStrategy)
            if is_multi_worker and strategy.extended._in_multi_worker_mode():
                # Across workers Keras averages the logs along axis 0, which a scalar does not have.
                return map_leaves(lambda value: value[None], logs)
            return logs

        # XLA compiles a train step's parts and not the whole, since chunks and Python losses lie between them.
        return adapted, self.jit_compile and step != self.train_step and not runs_in_python(self.loss)

    def _step_scope(self, step: StepFunction) -> contextlib.AbstractContextManager[None]:
        if step == self.train_step:
            return full_float32()
        return contextlib.nullcontext()

    def _build_under_strategy(self, batch: Element) -> None:
        keras_compat.build_for_training(self, specs_of(batch, 1))


def _replica_count() -> int:
    return tf.distribute.get_replica_context().num_replicas_in_sync


def _replica_id() -> tf.Tensor:
    return tf.cast(tf.distribute.get_replica_context().replica_id_in_sync_group, tf.int32)


def _place_in_global_batch(examples: Size) -> tuple[Size, Size]:
    """Return how many examples the earlier replicas hold, and how many all of them do."""
    if _replica_count() == 1:
        return 0, examples
    own = tf.one_hot(_replica_id(), _replica_count()) * tf.cast(examples, tf.float32)
    counts = tf.cast(tf.distribute.get_replica_context().all_reduce("SUM", own), tf.int32)
    return tf.reduce_sum(counts[: _replica_id()]), tf.reduce_sum(counts)


def _with_whole_microbatches(batch: Batch, ids: tf.Tensor) -> tuple[Batch, tf.Tensor]:
    """Exchange examples until each microbatch lies on one replica, where it can be clipped."""
    if _replica_count() == 1:
        return batch, ids
    context = tf.distribute.get_replica_context()
    # Gathering an empty tensor crashes TensorFlow, so each replica adds a blank example that no replica keeps.
    batch, ids = batches.append_blanks(batch, 1), tf.concat([ids, [-1]], 0)
    batch, ids = map_leaves(lambda tensor: context.all_gather(tensor, axis=0), (batch, ids))
    mine = tf.where((ids >= 0) & (ids % _replica_count() == _replica_id()))[:, 0]
    return batches.gather_rows((batch, ids), mine)


def _add_noise_once(
    totals: list[Sum],
    variables: list[keras.Variable],
    recipe: PrivateRecipe,
    noise: draws.Noise | None,
    factor: tf.Tensor,
) -> list[Sum]:
    """Return `factor` × the noisy sums. The first replica gets them all, since the optimizer adds up the replicas'."""
    totals = [dense_sum(total, variable) for total, variable in zip(totals, variables, strict=True)]
    context = tf.distribute.get_replica_context()
    if _replica_count() > 1:
        totals = context.all_reduce("SUM", totals)  # Nothing but noise may be added to a sum that is on the grid.
    if tf.get_static_value(context.replica_id_in_sync_group):
        return list(map(tf.zeros_like, totals))
    shapes = [variable.shape for variable in variables]
    # A network that was built only for this step has more weights than the caller drew for.
    if noise is None or noise.cells.shape != [draws.noise_size(shapes)]:
        noise = draws.noise(recipe, draws.noise_size(shapes))
    grid = Grid(*tf.unstack(noise.grid))
    if _replica_count() > 1:
        factor *= tf.cast(_replica_id() == 0, factor.dtype)
    return scale_sums(map_leaves(grid.noisy_cells, totals, draws.split(noise.cells, shapes)), grid.cell * factor)


def _add_weight_penalties(
    gradients: list[Sum], variables: list[keras.Variable], scale: tf.Tensor
) -> tuple[list[Sum], tf.Tensor | None]:
    """Return the gradients with `scale` × the penalties' added, and the sum of the penalties if there are any."""
    gradients, penalties = list(gradients), []
    for number, variable in enumerate(variables):
        if variable.regularizer is None:
            continue
        with tf.GradientTape() as tape:
            penalty = tf.reduce_sum(variable.regularizer(variable))
        penalties.append(tf.cast(penalty, tf.float32))
        (gradient,) = scale_sums([tape.gradient(penalty, variable.value)], scale)
        if gradient is not None:
            gradients[number] = dense_sum(gradients[number], variable) + gradient
    if not penalties:
        return gradients, None
    return gradients, tf.add_n(penalties)
