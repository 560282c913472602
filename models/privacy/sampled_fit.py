"""The steps of one `fit` on Poisson batches: each is checked against the budget and counted before it is taken."""

import contextlib
import warnings
from collections.abc import Callable, Generator, Iterator
from typing import Self

import keras

from dsource import keras_compat
from dsource.errors import DsourceError
from dsource.keras_compat import Logs
from dsource.models.backend import SampledStep, as_train_function
from dsource.models.privacy import callbacks
from dsource.models.privacy.accounting import Budget, LedgerEntry
from dsource.models.privacy.exact_metrics import ExactMetrics
from dsource.models.privacy.ledger import STILL_BUDGETED, Ledger, Record
from dsource.models.privacy.sampling import PoissonSampler
from dsource.models.privacy.settings import checked_count
from dsource.models.step import kept_state
from dsource.nest import Element


class SampledFit(keras.callbacks.Callback):
    """Stands in for a PrivateModel's `train_function` while Keras runs its usual loop of epochs and callbacks.

    `current_step` checks the model's settings and returns the step for them, given the function that it replaces.
    With `validates_on_training_data`, the validation metrics are exact training metrics too.
    """

    def __init__(
        self,
        private: keras.Model,
        sampler: PoissonSampler,
        current_step: Callable[[PoissonSampler, object], SampledStep],
        epochs: int,
        steps_per_epoch: int | None,
        *,
        unit: str,
        validates_on_training_data: bool,
    ) -> None:
        super().__init__()
        self._unit, self._validates_on_training_data = unit, validates_on_training_data
        self._steps_taken = 0
        if steps_per_epoch is not None:
            steps_per_epoch = checked_count("steps_per_epoch", steps_per_epoch, least=1)
        self._private, self._sampler, self._current_step = private, sampler, current_step
        self._epochs, self._steps_per_epoch = epochs, steps_per_epoch
        self._own_function = as_train_function(self._take_steps)
        self._clean_up = contextlib.ExitStack()
        self._planned_for: tuple[object, ...] | None = None
        self._left_in_epoch = self._left_in_fit = self._left_in_budget = 0
        self._ledger = Ledger(private.network)
        self._checks_every_step = self._needs_check = False

    def __enter__(self) -> Self:
        self._next_batch = self._clean_up.enter_context(self._sampler.batches())
        return self

    def __exit__(self, *error: object) -> None:
        if self._private.train_function is self._own_function:
            self._private.train_function = self._keras_function
        self._clean_up.close()
        self._ledger.check_weights()

    def with_callbacks(self, others: list[keras.callbacks.Callback]) -> list[keras.callbacks.Callback]:
        """Return all the callbacks to run, arranged so that no change that one makes passes for a private step's."""
        self._checks_every_step = any(map(callbacks.may_write_between_steps, others))
        self._exact_metrics = ExactMetrics(others, self._controls, self._end_for_steering)
        self._clean_up.enter_context(self._exact_metrics.watching())
        arranged = [self, *callbacks.around_averaging(others, self._expect_average, self._check_weights)]
        if getattr(self._private.optimizer, "use_ema", False):
            # Keras puts the average in place of the weights right after the last epoch's callbacks.
            arranged.append(keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: self._expect_average()))
        return arranged

    def _controls(self, with_weights: bool) -> object:
        model = self._private
        controls = (
            model.stop_training,
            float(keras.ops.convert_to_numpy(model.optimizer.learning_rate)),
            self._settings(),
        )
        if not with_weights:
            return controls
        trainable = [layer.trainable for layer in keras_compat.all_layers(model)]
        return controls, repr(model.optimizer.get_config()), trainable, self._ledger.weights.checksums()

    def _end_for_steering(self, callback: keras.callbacks.Callback) -> None:
        self._ledger.end_guarantee("steered")
        warnings.warn(
            f"{type(callback).__name__} has read an exact training metric and then changed the training, so the model "
            "has no privacy guarantee. Steer by validation data, in a callback that reads no training metric.",
            stacklevel=2,
        )

    def _expect_average(self) -> None:
        """Allow the weights to become their moving average, which reveals no more than the steps did."""
        self._ledger.check_weights()
        self._ledger.weights.expect_change()

    def _check_weights(self) -> None:
        self._ledger.check_weights()

    def steps_before(self, epoch: int) -> int:
        """Return the steps in that many epochs, which differ by a step to sample each example once on average."""
        if self._steps_per_epoch:
            return epoch * self._steps_per_epoch
        return -(-epoch * self._sampler.population // self._sampler.batch_size)

    def on_train_begin(self, logs: Logs | None = None) -> None:
        self._keras_function = self._private.train_function
        self._private.train_function = self._own_function

    def on_train_end(self, logs: Logs | None = None) -> None:
        self._check_weights()

    def on_epoch_end(self, epoch: int, logs: Logs | None = None) -> None:
        self._check_weights()

    def on_test_begin(self, logs: Logs | None = None) -> None:
        self._check_weights()

    def on_epoch_begin(self, epoch: int, logs: Logs | None = None) -> None:
        self._check_weights()
        self._needs_check = True  # Once more, after the other callbacks have had their turn.
        # Not earlier, since a callback may restore a checkpoint, with its ledger and epoch, when training begins.
        self._left_in_epoch = self.steps_before(epoch + 1) - self.steps_before(epoch)
        self._left_in_fit = self.steps_before(self._epochs) - self.steps_before(epoch)
        if self._planned_for is None:
            self._plan()
            if not self._left_in_budget:
                raise DsourceError(f"Not one step fits in the budget: {self._spent()}. Raise the target or the noise.")

    def _take_steps(self, batches: Iterator[Element]) -> Logs:
        if isinstance(batches, Generator):
            # A callback has called train_on_batch.
            return self._keras_function(batches)
        if self._needs_check:
            self._check_weights()
        logs = None
        for _ in range(min(self._private.steps_per_execution, self._left_in_epoch)):
            if self._planned_for != self._circumstances():
                self._plan()
            if self._left_in_budget:
                logs = self._take_step()
            if self._left_in_fit and not self._left_in_budget:
                self._stop()
                break
        # Callbacks run next. At an epoch's end, the weights are checked ahead of theirs.
        self._needs_check = self._checks_every_step
        if self._needs_check:
            self._check_weights()
        if logs is None:
            raise StopIteration
        return logs

    def _take_step(self) -> Logs:
        batch = self._next_batch()
        # Counted first: an interruption may come after the weights have changed.
        self._record.steps += 1
        self._left_in_epoch -= 1
        self._left_in_fit -= 1
        self._left_in_budget -= 1
        self._ledger.weights.expect_change()
        self._steps_taken += 1
        if self._steps_taken.bit_count() > 1:  # Looking at steps 1, 2, 4 and so on costs next to nothing.
            return self._step(batch, self._record.noise_multiplier)
        code = _users_code(self._private)
        before = kept_state.Snapshot(code, with_tensors=False)
        logs = self._step(batch, self._record.noise_multiplier)
        kept = kept_state.Snapshot(code, with_tensors=False).changed_since(before)
        if kept:
            self._ledger.end_guarantee("kept-state")
            warnings.warn(f"A step changed {kept[0]}, so the model has no privacy guarantee.", stacklevel=2)
        return logs

    def _circumstances(self) -> tuple[object, ...]:
        """Return what a callback may change between two steps."""
        return Ledger.revision, self._settings()

    def _settings(self) -> tuple[object, ...]:
        model = self._private
        budget = model.target_epsilon, model.delta, model.accountant
        return model.noise_multiplier, budget, model.clip_norm, model.microbatches, model.method

    def _plan(self) -> None:
        model, rate = self._private, self._sampler.rate
        self._step = self._current_step(self._sampler, self._keras_function)
        self._ledger = Ledger(model.network)  # Making the step may have built the network.
        exact = list(model.get_metrics_result())
        if self._validates_on_training_data:
            exact += [f"val_{name}" for name in exact]
        self._exact_metrics.add(exact)
        self._ledger.begin_training()
        microbatched = model.microbatches is not None
        self._left_in_budget = self._left_in_fit
        if model.target_epsilon is not None:
            if set(self._ledger.reasons_for_no_guarantee()) - STILL_BUDGETED:
                raise DsourceError(
                    f"The model cannot keep a target epsilon, since {model.no_guarantee}. Build a new network."
                )
            budget = Budget(model.target_epsilon, model.delta, model.accountant, model.ledger)
            if model.noise_multiplier is None:
                model.noise_multiplier = budget.least_noise(
                    sampling_rate=rate, steps=self._left_in_fit, microbatched=microbatched
                )
            planned = LedgerEntry(rate, model.noise_multiplier, self._left_in_fit, microbatched)
            self._left_in_budget = budget.steps_allowed(planned)
        if self._left_in_budget:
            noise, population = float(model.noise_multiplier or 0), self._sampler.population
            self._record = Record(rate, noise, microbatched=microbatched, unit=self._unit, population=population)
            if self._sampler.randomness.seed is not None:
                self._record.no_guarantee = "seed"
            elif not self._record.noise_multiplier:
                self._record.no_guarantee = "no-noise"
            self._ledger.add(self._record)
        self._planned_for = self._circumstances()

    def _stop(self) -> None:
        self._private.stop_training = True
        warnings.warn(
            f"Training stops {self._left_in_fit:,} steps early, as the next would pass the budget: {self._spent()}.",
            stacklevel=2,
        )

    def _spent(self) -> str:
        model = self._private
        return f"epsilon is {model.epsilon():.4g} of a target of {model.target_epsilon:g}, at delta {model.delta:g}"


def _users_code(model: keras.Model) -> dict[str, object]:
    """Return the losses and layers that may call Python in a step. A plain `PythonLoss` watches its own function."""
    losses = [loss for loss in model._untracked.losses if not type(loss).__module__.startswith("dsource.")]
    code: dict[str, object] = {"loss": losses}
    for layer in keras_compat.all_layers(model.network):
        if isinstance(layer, keras.layers.Lambda) or not type(layer).__module__.startswith("keras"):
            code[layer.name] = layer
    return code
