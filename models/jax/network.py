"""The forward pass: a Keras model run on given weights without changing it, and one example's own loss."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import keras

from dsource import keras_compat, nest
from dsource.errors import DsourceError
from dsource.keras_compat import CompiledLoss, LossArgument
from dsource.models.jax.batches import Batch
from dsource.models.step.adapters import factors_apart
from dsource.models.step.independence import runs_in_python, with_attributes
from dsource.nest import Element

Values: TypeAlias = list[jax.Array]
"""One for each of a `Network`'s weights."""


class Prediction(NamedTuple):
    """A model's outputs, with their masks held as arrays that survive slicing."""

    values: Element
    masks: list[jax.Array | None]

    @classmethod
    def of(cls, outputs: Element) -> "Prediction":
        outputs = nest.map_structure(keras.ops.convert_to_tensor, outputs)
        return cls(outputs, list(map(keras_compat.get_mask, nest.flatten(outputs))))

    def outputs(self) -> Element:
        """Return the outputs, with their masks attached again."""
        for array, mask in zip(nest.flatten(self.values), self.masks, strict=True):
            keras_compat.set_mask(array, mask)
        return self.values


class Outcome(NamedTuple):
    """What a batch gives, with a row for each example."""

    losses: list[jax.Array]
    """The loss to differentiate, then each output's part of it if there are several."""
    prediction: Prediction


class Scope(keras.StatelessScope):
    """Gives the layers these values for their weights, and random draws that follow from `seed`."""

    def __init__(self, weights: Sequence[keras.Variable], values: Values, seed: jax.Array) -> None:
        super().__init__(collect_losses=True, initialize_variables=False)
        self.state_mapping.update(zip(map(id, weights), values, strict=True))
        self.seed, self.draws = seed, 0
        self.updates: list[tuple[keras.Variable, jax.Array]] = []

    def get_current_value(self, variable: keras.Variable) -> jax.Array | None:
        if not keras_compat.is_seed_state(variable):
            return super().get_current_value(variable)
        self.draws += 1
        return jax.random.fold_in(self.seed, self.draws)

    def add_update(self, update: tuple[keras.Variable, jax.Array]) -> None:
        if not keras_compat.is_seed_state(update[0]):
            self.updates.append(update)
            super().add_update(update)


class Network:
    """A model and its loss, as functions of the model's weights."""

    def __init__(
        self, model: keras.Model, loss: CompiledLoss, variables: Sequence[keras.Variable], *, training: bool
    ) -> None:
        self.model, self.loss, self.variables, self.training = model, loss, list(variables), training
        self.weights = list({id(weight): weight for weight in (*variables, *model.weights)}.values())
        places = {id(weight): place for place, weight in enumerate(self.weights)}
        self.places = [places[id(variable)] for variable in variables]
        """Where the variables to differentiate are among the weights."""
        self._total_and_parts = None
        if loss.loss is not None:
            joined = loss._replace(loss=keras.tree.map_structure(_called_for_all_examples, loss.loss))
            self._total_and_parts = keras_compat.pair_losses(joined, _summed_loss, contextlib.nullcontext)

    def values(self) -> Values:
        return [weight.value for weight in self.weights]

    def draw_seeds(self, examples: int) -> jax.Array:
        """Return a key for each example, from the model's own generator, so that seeding Keras seeds these too."""
        generator = next(iter(keras_compat.seed_generators(self.model)), None) or keras.random.SeedGenerator()
        return jax.random.bits(generator.next(), (examples, 2), jnp.uint32)

    def predict(self, values: Values, x: Element) -> Prediction:
        """Call the model on a whole batch, always with the same random draws."""
        with self._scope(values, None):
            return Prediction.of(self.model(x, training=self.training))

    def penalties(self, values: Values, x: Element) -> list[jax.Array]:
        """Return what the layers add to the loss of a whole batch."""
        with self._scope(values, None) as scope:
            self.model(x, training=self.training)
        return scope.losses

    def run(self, values: Values, example: Batch) -> tuple[Outcome, Scope]:
        """Return the outcome of a batch of one, and the scope that saw what the layers drew and assigned."""
        with self._scope(values, example.seeds) as scope:
            prediction = Prediction.of(self.model(example.x, training=self.training))
            if any(array.shape[:1] != (1,) for array in nest.flatten(prediction)):
                shapes = [array.shape for array in nest.flatten(prediction.values)]
                raise DsourceError(
                    f"For one example, {self.model.name!r} returns shapes {shapes}. "
                    "The first axis of every output must count the examples."
                )
            total = jnp.zeros((), keras.config.floatx())
            parts: Sequence[jax.Array] = []
            if self._total_and_parts:
                total, parts = self._total_and_parts(example.y, prediction.outputs(), example.weight)
        for penalty in scope.losses:
            total += jnp.sum(penalty).astype(total.dtype)
        if len(parts) == 1:
            parts = []
        return Outcome([loss.reshape(1) for loss in (total, *parts)], prediction), scope

    @contextlib.contextmanager
    def _scope(self, values: Values, seeds: jax.Array | None) -> Iterator[Scope]:
        if seeds is None:
            seeds = jnp.zeros((1, 2), jnp.uint32)
        # cuDNN's one op cannot be vectorized.
        with (
            keras_compat.without_cudnn(self.model),
            factors_apart(self.model),
            Scope(self.weights, values, seeds[0]) as scope,
        ):
            yield scope


def full_float32() -> contextlib.AbstractContextManager[None]:
    """Return a context in which products are traced with all their bits. A GPU would keep 10, and a TPU 7."""
    return jax.default_matmul_precision("highest")


def _summed_loss(loss: keras.Loss, labels: Element, outputs: Element, weight: Element) -> jax.Array:
    return jnp.sum(loss(labels, outputs, weight))


def _called_for_all_examples(loss: LossArgument) -> LossArgument:
    """Let a Python loss take a chunk in one call. One that is hidden inside another loss gets one example a call."""
    if isinstance(loss, keras.Loss) and runs_in_python(loss):
        return with_attributes(loss, _takes_mapped_examples=True)
    return loss
