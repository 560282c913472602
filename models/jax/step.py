"""A train step that follows a recipe.

It reads the model's variables and writes them back, so callbacks and the ledger always see the present weights, and a
step that fails leaves them as they were. Under `DataParallel` it is still one program, so the noise is added once.
"""

import collections
import functools
import math
import warnings
from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import keras
import numpy as np

from dsource import keras_compat
from dsource.keras_compat import Logs
from dsource.models.jax import batches
from dsource.models.jax.batches import Batch, row_count, take_rows
from dsource.models.jax.engine import Engine, Groups, Report, Sums, Tally
from dsource.models.jax.network import Prediction, full_float32
from dsource.models.jax.plan import Plan
from dsource.models.jax.python_calls import own_errors_unwrapped
from dsource.models.step.clipping import Clipping
from dsource.models.step.noise import Grid
from dsource.models.step.recipe import PrivateRecipe, Recipe
from dsource.models.step.uneven import Grouped, Sizes, Uneven, masks_padding
from dsource.models.step.wrapper import Wrapper, overrides
from dsource.nest import Element

# Examples of one length are computed this many at a time, so that each length is compiled once.
_ALIKE_EXAMPLES = 8
# Groups of like sizes are computed together, in pieces of about this many rows.
_ROWS_OF_GROUPS = 256
T = TypeVar("T")


class _Ending(NamedTuple):
    """What the update needs beside the sums."""

    denominator: Element
    noise: tuple[Element, Grid] | None
    x_for_state: Element
    """For an ordinary call of the network, if its layers update their state."""


class Step:
    """The compiled parts of a step. A batch of one shape needs only `_whole`; any other is summed piece by piece."""

    def __init__(self, model: Wrapper, engine: Engine) -> None:
        self._model, self.engine = model, engine
        state = [*model.variables, *model.optimizer.variables, *model.metrics_variables]
        self._state = list({id(variable): variable for variable in state}.values())
        self._sizes = [math.prod(variable.shape) for variable in engine.network.variables]
        self._compiled: dict[tuple[str, Clipping], Callable[..., Element]] = {}
        self._calls_python = False
        self._last_result: Element = None

    def plan(self, batch: Batch, recipe: Recipe | None) -> Plan:
        """Return the plan for examples of this shape. Refuse a network that a private recipe cannot take."""
        plan = self.engine.plan(batch)
        if isinstance(recipe, PrivateRecipe):
            recipe.check_network(self.engine.network.variables, plan.data_updated_layers)
        self._calls_python |= plan.calls_python
        return plan

    def __call__(self, data: Element, recipe: Recipe) -> Logs:
        sizes = ids = None
        if isinstance(data, Grouped):
            data, ids = data
        if isinstance(data, Uneven):
            data, sizes = data
        batch = batches.as_batch(data)
        if sizes is not None and masks_padding(self.engine.network.model, sizes):
            batch, sizes = batches.with_longer_padding(batch), None
        examples, like = row_count(batch), batch
        if sizes is not None:
            like = next(batches.alike_examples(batch, sizes, np.zeros(1, int)))
        plan = self.plan(like, recipe)

        drawn, x_for_state = None, batch.x
        if isinstance(recipe, PrivateRecipe):
            drawn = recipe.noise(sum(self._sizes)), recipe.grid(sum(self._sizes))
            # Not even the batch's size may reach the state.
            x_for_state = jax.tree.map(lambda array: np.zeros((1, *array.shape[1:]), array.dtype), batch.x)
            if plan.is_random or sizes is not None:
                batch = batch._replace(seeds=recipe.draws.example_seeds(examples).astype(np.uint32))
        if not plan.updates_state:
            x_for_state = None
        ending = _Ending(np.float32(recipe.denominator or max(examples, 1)), drawn, x_for_state)

        if recipe.microbatches and isinstance(recipe, PrivateRecipe):
            ids = recipe.draws.microbatch_ids(examples, recipe.microbatches)
        elif recipe.microbatches:
            ids = np.arange(examples) * recipe.microbatches // max(examples, 1)
        if sizes is not None or ids is not None or not examples:
            totals = self._sum_in_pieces(batch, sizes, ids, recipe, ending)
            return self._run(self._update, recipe.clipping, totals, ending)
        if isinstance(recipe, PrivateRecipe) and recipe.expected_size:
            batch = _on_devices(batch, batches.padded_size(examples, recipe.expected_size))
        return self._run(self._whole, recipe.clipping, batch, np.int32(examples), ending)

    def _sum_in_pieces(
        self, batch: Batch, sizes: Sizes | None, ids: np.ndarray | None, recipe: Recipe, ending: _Ending
    ) -> Sums:
        """Return the clipped sum of examples of several shapes, or of groups by `ids`, from pieces of one size."""
        examples, clipping = row_count(batch), recipe.clipping
        batch = jax.tree.map(np.asarray, batch)
        size = _ALIKE_EXAMPLES
        if sizes is None:
            size = min(self.engine.chunk_size(batch), _ROWS_OF_GROUPS)

        def total_of(rows: np.ndarray, clipping: Clipping) -> Sums:
            totals = zeros
            for piece in _pieces(batch, sizes, rows, size):
                self.plan(piece, recipe)
                count = np.int32(row_count(piece))
                totals = self._run(
                    self._add_piece, clipping, totals, _on_devices(piece, size), count, ending.denominator
                )
            return totals

        zeros = self._run(self._zeros, clipping)
        if ids is None:
            return total_of(np.arange(examples), clipping)
        totals = zeros
        alike: dict[int, list[np.ndarray]] = collections.defaultdict(list)
        alone: list[np.ndarray] = []
        for members in batches.groups(ids):
            width = 1 << (len(members) - 1).bit_length()
            (alike[width] if sizes is None and width <= size else alone).append(members)
        for width, groups in alike.items():
            for start in range(0, len(groups), size // width):
                rows, layout = _side_by_side(groups[start : start + size // width], size // width, width, size)
                piece, count = batches.with_fillers(take_rows(batch, rows), size), np.int32(len(rows))
                totals = self._run(self._add_piece, clipping, totals, piece, count, ending.denominator, layout)
        for members in alone:
            own = total_of(members, _Unclipped(None, clipping.is_strict))
            totals = self._run(self._add_microbatch, clipping, totals, own, np.float32(len(members)))
        return totals

    def _run(self, part: Callable[..., T], clipping: Clipping, *arguments: Element) -> T:
        """Call a part of the step as compiled code, and then make the assignments that it made."""
        key = part.__name__, clipping
        if key not in self._compiled:
            self._compiled[key] = functools.partial(self._stateless, functools.partial(part, clipping))
            if not self._model.run_eagerly:
                self._compiled[key] = jax.jit(self._compiled[key])
        jax.block_until_ready(self._last_result)  # The host prepares one step ahead, and no further.
        values = list(map(keras_compat.stored_value, self._state))
        if self._calls_python:  # Its errors must come before the weights are replaced.
            with own_errors_unwrapped():
                result, assigned = jax.block_until_ready(self._compiled[key](values, *arguments))
        else:
            result, assigned = self._compiled[key](values, *arguments)
        for place, value in assigned.items():
            keras_compat.store_value(self._state[place], value)
        self._last_result = result
        return result

    def _stateless(
        self, function: Callable[..., T], values: list[jax.Array], *arguments: Element
    ) -> tuple[T, dict[int, jax.Array]]:
        """Return the function's result at these values of the state, and what it assigned, by place."""
        mapping = list(zip(self._state, values, strict=True))
        with full_float32(), keras.StatelessScope(mapping, initialize_variables=False) as scope:
            before = list(map(scope.get_current_value, self._state))
            result = function(*jax.tree.map(jnp.asarray, arguments))
        after = enumerate(map(scope.get_current_value, self._state))
        return result, {place: value for place, value in after if value is not before[place]}

    # The parts, which are traced

    def _whole(self, clipping: Clipping, batch: Batch, examples: jax.Array, ending: _Ending) -> Logs:
        return self._update(clipping, self._sum(clipping, batch, examples, ending.denominator), ending)

    def _zeros(self, clipping: Clipping) -> Sums:
        return self.engine.zero_sums()

    def _add_piece(
        self,
        clipping: Clipping,
        totals: Sums,
        piece: Batch,
        examples: jax.Array,
        denominator: jax.Array,
        groups: Groups | None = None,
    ) -> Sums:
        return jax.tree.map(jnp.add, totals, self._sum(clipping, piece, examples, denominator, groups))

    def _add_microbatch(self, clipping: Clipping, totals: Sums, own: Sums, size: jax.Array) -> Sums:
        norm = jnp.sqrt(sum(jnp.square(part).sum() for part in own)) / size
        self._model._track_norms(norm[None], clipping.norm, size[None])
        factor = clipping.microbatch_factors(norm, size)
        return [total + jnp.where(factor == 0, 0, factor * part) for total, part in zip(totals, own, strict=True)]

    def _sum(
        self,
        clipping: Clipping,
        batch: Batch,
        examples: jax.Array,
        denominator: jax.Array,
        groups: Groups | None = None,
    ) -> Sums:
        """Return the clipped sum of the first `examples` rows, and add those rows to the metrics."""
        network, optimizer = self.engine.network, self._model.optimizer
        if batch.seeds is None and self.engine.plan(batch).is_random:
            batch = batch._replace(seeds=network.draw_seeds(row_count(batch)))
        scale = jnp.float32(1)
        if isinstance(optimizer, keras.optimizers.LossScaleOptimizer) or optimizer.loss_scale_factor:
            # As in a plain step, so that 16-bit gradients overflow no sooner than they do there.
            scale = optimizer.scale_loss(scale) / denominator
        tally = Tally(
            self._metrics_state(), functools.partial(self._with_metrics, functools.partial(self._track, clipping))
        )
        totals, state = self.engine.clipped_sum(network.values(), batch, examples, clipping, scale, tally, groups)
        self._set_metrics_state(state)
        return totals

    def _metrics_state(self) -> dict[int, jax.Array]:
        measuring = set(map(id, self._model.metrics_variables))
        return {place: variable.value for place, variable in enumerate(self._state) if id(variable) in measuring}

    def _set_metrics_state(self, state: dict[int, jax.Array]) -> None:
        for place, value in state.items():
            self._state[place].assign(value)

    def _with_metrics(
        self, update: Callable[..., None], state: dict[int, jax.Array], *arguments: Element
    ) -> dict[int, jax.Array]:
        """Return the metrics' state after `update`, and assign nothing. That is what a loop's body needs."""
        values = [state.get(place, variable.value) for place, variable in enumerate(self._state)]
        _, assigned = self._stateless(update, values, *arguments)
        return {place: assigned.get(place, value) for place, value in state.items()}

    def _update(self, clipping: Clipping, totals: Sums, ending: _Ending) -> Logs:
        model, variables = self._model, self.engine.network.variables
        if ending.noise is not None:
            cells, grid = ending.noise
            parts = zip(totals, jnp.split(cells, np.cumsum(self._sizes)[:-1]), strict=True)
            totals = [grid.noisy_cells(total, part.reshape(total.shape)) * grid.cell for total, part in parts]
        if ending.x_for_state is not None:
            # The engine's passes change no state, so layers such as SpectralNormalization get an ordinary call.
            # As in plain Keras on JAX, what they assign to trainable variables is not kept.
            kept = [variable.value for variable in variables]
            with keras_compat.without_cudnn(model.network):
                model.network(ending.x_for_state, training=True)
            for variable, value in zip(variables, kept, strict=True):
                variable.assign(value)
        loss_scale = model.optimizer.scale_loss(jnp.float32(1))
        gradients = []
        for total, variable in zip(totals, variables, strict=True):
            gradient = total / ending.denominator
            if variable.regularizer is not None:
                gradient += jax.grad(functools.partial(_penalty, variable))(variable.value)
            gradients.append((gradient * loss_scale).astype(variable.dtype))
        _apply(model.optimizer, gradients, variables)
        return model.get_metrics_result()

    def _track(self, clipping: Clipping, batch: Batch, report: Report, examples: jax.Array) -> None:
        model, counted = self._model, jnp.arange(row_count(batch)) < examples
        loss, *losses_of_outputs = (jnp.where(counted, losses, 0) for losses in report.outcome.losses)
        for variable in self.engine.network.variables:
            if variable.regularizer is not None:
                loss += _penalty(variable, variable.value).astype(loss.dtype)
        keras_compat.track_losses(model, loss, losses_of_outputs, counted)
        if not isinstance(clipping, _Unclipped):
            model._track_norms(report.norms, clipping.norm, counted)
        if keras_compat.has_compiled_metrics(model) or overrides(model, keras.Model, "compute_metrics"):
            self._compute_metrics((batch, report.outcome.prediction), examples)

    def _compute_metrics(self, rows: tuple[Batch, Prediction], examples: jax.Array) -> None:
        """Show the metrics the first `examples` rows, in blocks and then singly. Not every metric heeds a weight."""

        def show(batch: Batch, prediction: Prediction) -> None:
            self._model.compute_metrics(batch.x, batch.y, prediction.outputs(), sample_weight=batch.weight)

        def add_block(size: int, number: jax.Array, state: dict[int, jax.Array]) -> dict[int, jax.Array]:
            block = jax.tree.map(lambda array: jax.lax.dynamic_slice_in_dim(array, number * size, size), rows)
            return self._with_metrics(show, state, *block)

        size = math.isqrt(row_count(rows))
        state = jax.lax.fori_loop(0, examples // size, functools.partial(add_block, size), self._metrics_state())
        state = jax.lax.fori_loop(examples // size * size, examples, functools.partial(add_block, 1), state)
        self._set_metrics_state(state)


class _Unclipped(Clipping):
    """For the examples of a microbatch, whose own norms are not logged."""


def _side_by_side(groups: list[np.ndarray], count: int, width: int, size: int) -> tuple[np.ndarray, Groups]:
    """Return the groups' rows, and where they are in a piece of `size` rows with room for `count` groups."""
    sizes = np.zeros(count, np.int32)
    sizes[: len(groups)] = list(map(len, groups))
    members = np.minimum((np.cumsum(sizes) - sizes)[:, None] + np.arange(width), size - 1).astype(np.int32)
    of_rows = np.pad(np.repeat(np.arange(count, dtype=np.int32), sizes), (0, size - sizes.sum()))
    return np.concatenate(groups), Groups(members, np.arange(width) < sizes[:, None], of_rows)


def _pieces(batch: Batch, sizes: Sizes | None, rows: np.ndarray, size: int) -> Iterator[Batch]:
    for alike in batches.alike_examples(batch, sizes, rows):
        for start in range(0, row_count(alike), size):
            yield take_rows(alike, slice(start, start + size))


def _on_devices(batch: Batch, size: int) -> Batch:
    """Fill the batch up to at least `size` rows, and share them out equally if there are several devices."""
    distribution = keras.distribution.distribution()
    if distribution is None:
        return batches.with_fillers(batch, size)
    devices = distribution.device_mesh.devices.size
    return keras_compat.distribute_jax_batch(batches.with_fillers(batch, size + -size % devices))


def _penalty(variable: keras.Variable, value: jax.Array) -> jax.Array:
    return jnp.sum(variable.regularizer(value)).astype(jnp.float32)


def _apply(optimizer: keras.Optimizer, gradients: list[jax.Array], variables: list[keras.Variable]) -> None:
    if not variables:
        warnings.warn("The model does not have any trainable weights.", stacklevel=2)
    elif isinstance(optimizer, keras.optimizers.LossScaleOptimizer):
        # Its `apply` assigns inside a branch, which JAX cannot trace.
        own, trainable = ([variable.value for variable in group] for group in (optimizer.variables, variables))
        trainable, own = optimizer.stateless_apply(own, gradients, trainable)
        for variable, value in zip([*variables, *optimizer.variables], [*trainable, *own], strict=True):
            variable.assign(value)
    else:
        optimizer.apply(gradients, variables)
