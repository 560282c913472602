"""The ties between a `Step` and Keras' `fit`, for any wrapper and for the Poisson batches of a private one."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import jax
import keras

from dsource import keras_compat
from dsource.errors import DsourceError
from dsource.keras_compat import Logs
from dsource.models.jax.batches import as_batch, row_count, specs_of
from dsource.models.jax.engine import Engine
from dsource.models.jax.network import Network
from dsource.models.jax.step import Step
from dsource.models.methods import warn_of_fallback
from dsource.models.step.recipe import PrivateRecipe, Recipe
from dsource.models.step.uneven import Grouped
from dsource.models.step.wrapper import Wrapper
from dsource.nest import Batch, Element


class Trainer(keras_compat.JaxTrainerHooks, Wrapper):
    """Its `train_step` takes only a batch and assigns to the variables, as on TensorFlow."""

    _private_steps_use_xla = True

    def _plan_step(self, data: Element, recipe: Recipe | None = None) -> Step:
        if not self.compiled:
            raise DsourceError("Call compile first: the plan depends on the loss.")
        batch = as_batch(data)
        if not keras_compat.is_ready_to_train(self):
            keras_compat.build_for_training(self, specs_of(batch, 1)[:3])
        variables, steps = self.trainable_variables, self._untracked.engines
        key = (self.method, self.memory_limit, self.run_eagerly, *map(id, variables))
        is_new = key not in steps
        if is_new:
            loss = self._loss_for_engine()
            network = Network(self.network, loss, variables, training=True)
            steps[key] = Step(self, Engine(network, method=self.method, memory_limit=self.memory_limit))
        plan = steps[key].plan(batch, recipe)
        if is_new:
            warn_of_fallback(plan.choices, self.method, stacklevel=2)
        self._untracked.latest_plan = plan.choices
        return steps[key]

    def _take_step(self, data: Element, recipe: Recipe) -> Logs:
        return self._plan_step(data, recipe)(data, recipe)

    def train_on_batch(self, *args: object, **kwargs: object) -> Element:
        """Take one step, whatever `steps_per_execution` is, and even while a private `fit` calls its callbacks."""
        running = self.train_function
        self.train_function = lambda state, batches: (self.train_step(next(batches)), keras_compat.NO_JAX_STATE)
        try:
            return super().train_on_batch(*args, **kwargs)
        finally:
            self.train_function = running

    def evaluate(self, *args: Any, **kwargs: Any) -> Element:
        with keras_compat.forgetting_jax_state(self):
            return super().evaluate(*args, **kwargs)

    def predict(self, *args: object, **kwargs: object) -> Element:
        with keras_compat.forgetting_jax_state(self):
            return super().predict(*args, **kwargs)


class SampledStep:
    """One update from one Poisson batch. Whoever calls it enters the step in the ledger first."""

    @staticmethod
    def takes_every_core() -> bool:
        return False

    def __init__(self, model: Trainer, recipe: PrivateRecipe, first_batch: Batch, key: object) -> None:
        self.key = key  # What the step was made for.
        if isinstance(first_batch, Grouped):
            first_batch = first_batch.rows
        self._recipe, self._step = recipe, model._plan_step(first_batch, recipe)

    def __call__(self, batch: Batch, noise_multiplier: float) -> Logs:
        return self._step(batch, replace(self._recipe, noise_multiplier=lambda: noise_multiplier))


def as_train_function(take_steps: Callable[[Iterator[Element]], Logs]) -> Callable[..., Element]:
    """Return a `train_function` that reads none of Keras' batches."""
    return lambda state, batches: (take_steps(iter(())), keras_compat.NO_JAX_STATE)


def epoch_for_keras(batches: Callable[[], Iterator[Element]], first_batch: Batch, steps: int) -> keras.utils.PyDataset:
    """Return data from which Keras' `fit` learns an epoch's length and shapes. No step is taken on it."""
    as_batch(first_batch)  # Its refusals are clearer than Keras'.

    class Epoch(keras.utils.PyDataset):
        def __len__(self) -> int:
            return steps

        def __getitem__(self, index: int) -> Element:
            batch = next(batches())
            if not row_count(batch):  # Not every layer can be built from an empty batch.
                return first_batch
            return batch

    return Epoch()


def check_private_devices(model: Trainer) -> None:
    """Refuse a distribution under which the steps would not be the ones that the ledger describes."""
    if jax.process_count() > 1:
        raise DsourceError(
            "PrivateModel cannot keep its guarantee across several JAX processes: it needs one process to draw "
            "each batch, add the noise once and count the steps. Use DataParallel on the devices of one machine."
        )
    distribution = keras.distribution.distribution()
    if distribution is not None and not isinstance(distribution, keras.distribution.DataParallel):
        raise DsourceError(f"PrivateModel does not support {type(distribution).__name__}. Use DataParallel, or none.")


class CheckpointText:
    """Does nothing, since JAX has no checkpoints that find a model's state through its attributes."""

    def __init__(self, save: Callable[[], str], restore: Callable[[str | bytes], None]) -> None:
        pass
