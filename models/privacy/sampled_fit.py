"""The steps of one `fit` on Poisson batches: each is checked against the budget and counted before it is taken."""

import contextlib
import warnings
from collections.abc import Generator
from typing import TYPE_CHECKING, Any, Self

import keras

from dsource.errors import DsourceError
from dsource.models.privacy.accounting import LedgerEntry
from dsource.models.privacy.budget import Budget
from dsource.models.privacy.ledger import Ledger, Record
from dsource.models.privacy.refusals import check_budget_applies
from dsource.models.privacy.sampling import PoissonSampler, batch_spec
from dsource.models.privacy.settings import checked_count
from dsource.models.privacy.step import SampledStep

if TYPE_CHECKING:
    from dsource.models.privacy.model import PrivateModel


class SampledFit(keras.callbacks.Callback):
    """Stands in for the model's `train_function` while Keras runs its usual loop of epochs and callbacks."""

    def __init__(
        self, private: "PrivateModel", sampler: PoissonSampler, *, epochs: int, steps_per_epoch: int | None
    ) -> None:
        super().__init__()
        if type(private).train_step.__module__ != "dsource.models.privacy.model":
            raise DsourceError(
                f"{type(private).__name__} overrides train_step, so its steps cannot be accounted for. "
                "Put what it does to each example into the network or the loss."
            )
        self._private, self._sampler, self._epochs = private, sampler, epochs
        self._steps_per_epoch = (
            None if steps_per_epoch is None else checked_count("steps_per_epoch", steps_per_epoch, least=1)
        )
        self._clean_up = contextlib.ExitStack()
        self._keras_function: Any = None
        self._planned_for: tuple[Any, ...] | None = None
        self._left_in_epoch = self._left_in_fit = self._left_in_budget = 0

    def __enter__(self) -> Self:
        self._next_batch = self._clean_up.enter_context(self._sampler.batches())
        return self

    def __exit__(self, *error: Any) -> None:
        if self._private.train_function == self._take_steps:
            self._private.train_function = self._keras_function
        self._clean_up.close()

    def steps_before(self, epoch: int) -> int:
        """Epochs differ by a step, so that n of them sample each example n times on average."""
        if self._steps_per_epoch:
            return epoch * self._steps_per_epoch
        return -(-epoch * self._sampler.examples.length // self._sampler.batch_size)

    def on_train_begin(self, logs: Any = None) -> None:
        self._keras_function = self._private.train_function
        self._private.train_function = self._take_steps

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        # Not earlier, since a callback may restore a checkpoint, with its ledger and epoch, when training begins.
        self._left_in_epoch = self.steps_before(epoch + 1) - self.steps_before(epoch)
        self._left_in_fit = self.steps_before(self._epochs) - self.steps_before(epoch)
        if self._planned_for is None:
            self._plan()
            if not self._left_in_budget:
                raise DsourceError(f"Not one step fits in the budget: {self._spent()}. Raise the target or the noise.")

    def _take_steps(self, batches: Any) -> dict[str, Any]:
        if isinstance(batches, Generator):
            # A callback has called train_on_batch.
            return self._keras_function(batches)
        logs = None
        for _ in range(min(self._private.steps_per_execution, self._left_in_epoch)):
            if self._planned_for != self._circumstances():
                self._plan()
            if self._left_in_budget:
                logs = self._take_step()
            if self._left_in_fit and not self._left_in_budget:
                self._stop()
                break
        if logs is None:
            raise StopIteration
        return logs

    def _take_step(self) -> dict[str, Any]:
        batch = self._next_batch()
        # Counted first: an interruption may come after the weights have changed.
        self._record.steps += 1
        self._left_in_epoch -= 1
        self._left_in_fit -= 1
        self._left_in_budget -= 1
        return self._step(batch, self._record.noise_multiplier)

    def _circumstances(self) -> tuple[Any, ...]:
        """What a callback may change between two steps."""
        model = self._private
        budget = model.target_epsilon, model.delta, model.accountant
        return Ledger.revision, model.noise_multiplier, budget, model.clip_norm, model.microbatches, model.method

    def _plan(self) -> None:
        model, rate = self._private, self._sampler.rate
        model._check_settings()
        self._step = self._traced_step()
        microbatched = model.microbatches is not None
        self._left_in_budget = self._left_in_fit
        if model.target_epsilon is not None:
            check_budget_applies(model)
            budget = Budget(model.target_epsilon, model.delta, model.accountant, model.ledger)
            if model.noise_multiplier is None:
                model.noise_multiplier = budget.least_noise(
                    sampling_rate=rate, steps=self._left_in_fit, microbatched=microbatched
                )
            planned = LedgerEntry(rate, model.noise_multiplier, self._left_in_fit, microbatched)
            self._left_in_budget = budget.steps_allowed(planned)
        if self._left_in_budget:
            noise = float(model.noise_multiplier or 0)
            reason = "seed" if model._seed is not None else None if noise else "no-noise"
            self._record = Record(rate, noise, microbatched=microbatched, no_guarantee=reason)
            Ledger(model.network).add(self._record)
        self._planned_for = self._circumstances()

    def _traced_step(self) -> SampledStep:
        """The last fit's, unless something that its graph holds has changed. Compiling renews Keras' function."""
        model, sampler = self._private, self._sampler
        settings = model.clip_norm, model.microbatches, model.method, model.run_eagerly, sampler.batch_size
        variables = tuple(map(id, model.trainable_variables))
        key = self._keras_function, settings, variables, repr(batch_spec(sampler.examples.first))
        if model._sampled_step is None or model._sampled_step.key != key:
            model._sampled_step = SampledStep(model, sampler, key)
        return model._sampled_step

    def _stop(self) -> None:
        self._private.stop_training = True
        warnings.warn(
            f"Training stops {self._left_in_fit:,} steps early, as the next would pass the budget: {self._spent()}.",
            stacklevel=2,
        )

    def _spent(self) -> str:
        model = self._private
        return f"epsilon is {model.epsilon():.4g} of a target of {model.target_epsilon:g}, at delta {model.delta:g}"
