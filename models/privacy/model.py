"""A Keras model that trains with differential privacy, and knows what it has spent."""

import contextlib
import copy
import math
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras.src.backend.common import global_state
from keras.src.trainers.data_adapters import array_data_adapter, array_slicing

from dsource import DataSource, DsourceError, Mode
from dsource.models.engine import sums
from dsource.models.engine.batches import Batch, as_batch, count, each, take
from dsource.models.engine.clipping import Report
from dsource.models.engine.network import Prediction
from dsource.models.per_example_model import PerExampleModel
from dsource.models.privacy import draws, padding, refusals, settings
from dsource.models.privacy.accounting import LedgerEntry, total_epsilon
from dsource.models.privacy.ledger import REASONS, Ledger
from dsource.models.privacy.randomness import Randomness
from dsource.models.privacy.sampled_fit import SampledFit
from dsource.models.privacy.sampling import PoissonSampler, examples_of_arrays, examples_of_source
from dsource.models.privacy.step import SampledStep
from dsource.models.rules.forms import dims

_KERAS_BATCH_SIZE = 32
_LEDGER_KEY = "privacy_ledger"


@keras.saving.register_keras_serializable(package="dsource")
class PrivateModel(PerExampleModel):
    """Trains `network` by DP-SGD on Poisson batches that it samples itself.

    Each step clips the gradient of each example to `clip_norm`, sums, adds Gaussian noise of deviation
    `clip_norm × noise_multiplier`, and divides by the expected batch size. With `microbatches`, it clips the mean
    gradients of that many random groups and divides by their number.

    Guarantee:
        The weights and optimizer state after every step are together (`epsilon()`, `delta`)-differentially private
        for adding or removing one training example. The data set's size counts as public. Training metrics are not
        covered, nor is anything learnt from the data in another way, such as by `adapt()` or by tuning.

    Args:
        noise_multiplier: If None, the first `fit` sets it to the least that keeps its epochs within `target_epsilon`.
        target_epsilon: A budget for the network's whole history. Training stops before it is passed.
        accountant: `pld` or `rdp`.
        seed: For tests. It fixes the batches and the noise, and so ends the guarantee. No other seed has any effect.
        **kwargs: `method`, `memory_limit` and `name`, as for `PerExampleModel`.
    """

    clip_norm: Any
    microbatches: Any
    train_function: Any

    _drops_non_finite = True
    _weighs_microbatches_by_size = False
    _is_rehearsing = False
    _before_padding: Callable[[], Batch] | None = None

    def __init__(
        self,
        network: keras.Model,
        *,
        clip_norm: float,
        noise_multiplier: float | None = None,
        target_epsilon: float | None = None,
        delta: float = 1e-5,
        accountant: str = "pld",
        microbatches: int | None = None,
        seed: int | None = None,
        **kwargs: Any,
    ) -> None:
        clip_norm = settings.checked_positive("clip_norm", clip_norm)
        super().__init__(network, clip_norm=clip_norm, microbatches=microbatches, **kwargs)
        self.noise_multiplier, self.target_epsilon = noise_multiplier, target_epsilon
        self.delta, self.accountant = delta, accountant
        self._seed = None if seed is None else settings.checked_count("seed", seed)
        self._randomness = Randomness(self._seed)
        self._sampled_step: SampledStep | None = None
        self._ledger_in_tf_checkpoints = _LedgerState(network)
        self._check_settings()

    @property
    def ledger(self) -> tuple[LedgerEntry, ...]:
        """The network's private steps, oldest first: `sampling_rate`, `noise_multiplier`, `steps`, `microbatched`."""
        return Ledger(self.network).entries()

    @property
    def no_guarantee(self) -> str | None:
        """Why the weights have no guarantee, or None while they have one."""
        reasons = Ledger(self.network).reasons_for_no_guarantee()
        return "; ".join(REASONS.get(reason, reason) for reason in reasons) or None

    def epsilon(self, *, delta: float | None = None) -> float:
        """What all steps so far have spent, by default at the model's `delta`. Infinite without a guarantee."""
        delta = settings.checked_delta(self.delta if delta is None else delta)
        accountant = settings.checked_accountant(self.accountant)
        return math.inf if self.no_guarantee else total_epsilon(self.ledger, delta, accountant)

    def compile(self, *args: Any, jit_compile: bool | str = "auto", **kwargs: Any) -> None:
        """As in Keras, but without XLA and without dynamic loss scaling."""
        if jit_compile is True:
            warnings.warn("PrivateModel runs without XLA, which would compile anew for each batch size.", stacklevel=2)
        super().compile(*args, **{**kwargs, "jit_compile": False, "auto_scale_loss": False})
        refusals.check_optimizer(self.optimizer)

    def fit(
        self,
        x: Any = None,
        y: Any = None,
        batch_size: int | None = None,
        epochs: int = 1,
        verbose: Any = "auto",
        callbacks: Any = None,
        validation_split: float = 0.0,
        validation_data: Any = None,
        shuffle: Any = True,
        class_weight: Any = None,
        sample_weight: Any = None,
        initial_epoch: int = 0,
        steps_per_epoch: int | None = None,
        **options: Any,
    ) -> keras.callbacks.History:
        """As in Keras, but `batch_size` is the expected size, and `x` and `validation_data` may be a `DataSource`.

        Arrays and sources with `get_examples` are sampled, whatever `shuffle` says. Anything else is trained on in
        the batches that it comes in, and ends the guarantee. Each epoch's logs gain `epsilon`.
        """
        self._assert_compile_called("fit")
        self._check_settings()
        size = _KERAS_BATCH_SIZE if batch_size is None else settings.checked_count("batch_size", batch_size, least=1)
        if isinstance(validation_data, DataSource):
            validation_data = validation_data.get_inputs(Mode.EVAL, options.get("validation_batch_size") or size)
        examples = None
        if isinstance(x, DataSource):
            if y is not None or sample_weight is not None or validation_split:
                raise DsourceError("A source brings its own labels, weights and eval mode. Pass only the source.")
            examples = examples_of_source(x, class_weight)
            if examples is None:
                x, shuffle = x.get_inputs(Mode.TRAIN, size), False
        elif x is not None and array_data_adapter.can_convert_arrays(arrays := (x, y, sample_weight)):
            if validation_split and validation_data is None:
                arrays, validation_data = array_slicing.train_validation_split(arrays, validation_split)
            examples = examples_of_arrays(arrays, class_weight)
        elif x is None or y is not None or sample_weight is not None:
            raise DsourceError("Give fit a source, a data set, or only arrays. Convert lists with np.asarray.")

        options |= {"epochs": epochs, "verbose": verbose, "initial_epoch": initial_epoch}
        options["validation_data"] = validation_data
        log_epsilon = keras.callbacks.LambdaCallback(on_epoch_end=lambda _, logs: logs.update(epsilon=self.epsilon()))
        if examples is None:
            refusals.check_stream(self)
            warnings.warn(
                "These batches are not Poisson samples, so the model will have no privacy guarantee. "
                "Pass arrays, or a DataSource with get_examples.",
                stacklevel=2,
            )
            options |= {"class_weight": class_weight, "shuffle": shuffle}
            options |= {"steps_per_epoch": steps_per_epoch, "validation_split": validation_split}
            return super().fit(x, y, batch_size, callbacks=_ahead_of(callbacks, log_epsilon), **options)

        sampler = PoissonSampler(examples, size if batch_size else min(size, examples.length), self._randomness)
        if self.delta >= 1 / examples.length:
            warnings.warn(
                f"A delta of {self.delta:g} allows giving away one of {examples.length:,} examples outright. "
                f"Choose one well below {1 / examples.length:.1g}.",
                stacklevel=2,
            )
        with SampledFit(self, sampler, epochs=epochs, steps_per_epoch=steps_per_epoch) as steps:
            dataset = sampler.as_dataset(steps.steps_before(1))
            callbacks = _ahead_of(callbacks, steps, log_epsilon)
            return super().fit(dataset, batch_size=size, shuffle=False, callbacks=callbacks, **options)

    def train_step(self, data: Any) -> dict[str, Any]:
        """A clipped, noisy step on the caller's batch, which ends the guarantee. `fit` samples its own."""
        self._check_settings()
        refusals.check_layers(self._engine(data))
        if not self._is_rehearsing:
            refusals.check_stream(self)
            Ledger(self.network).end_guarantee("stream")
        # The graph holds this clipping norm, so the noise must go by it even if the attribute changes.
        clip_norm = self.clip_norm

        def noise(shapes: draws.Shapes) -> list[tf.Tensor]:
            return draws.noise_like(self._randomness, shapes, lambda: clip_norm * (self.noise_multiplier or 0))

        return self._noisy_step(data, noise, None)

    def _noisy_step(self, data: Any, noise: Callable[[draws.Shapes], list[Any]], expected_size: int | None) -> Any:
        self._noise = noise
        self._fixed_denominator = self.microbatches or expected_size
        batch = as_batch(*keras.utils.unpack_x_y_sample_weight(data))
        is_simple = not self.microbatches and self.distribute_strategy.num_replicas_in_sync == 1
        if expected_size and is_simple and padding.obeys_weights(self.loss, batch):
            longer = padding.padded(batch, expected_size)
            # Activity penalties take no weights.
            if not self._engine(longer).facts.penalized:
                data, self._before_padding = longer, lambda: batch
        try:
            refusals.check_layers(self._engine(data))
            return super().train_step(data)
        finally:
            self._before_padding = None

    def _track(self, report: Report, penalty: tf.Tensor | None) -> None:
        super()._track(take(report, 0, count(self._before_padding())) if self._before_padding else report, penalty)

    def compute_metrics(self, x: Any, y: Any, y_pred: Any, sample_weight: Any = None) -> dict[str, Any]:
        if self._before_padding:
            x, y, sample_weight, _ = self._before_padding()
            y_pred = take(Prediction.of(y_pred), 0, count(x)).outputs()
        return super().compute_metrics(x, y, y_pred, sample_weight=sample_weight)

    @contextlib.contextmanager
    def _rehearsal(self) -> Iterator[None]:
        """Steps stay out of the ledger, for a profiler that puts the weights and the optimizer back afterwards."""
        function, self._is_rehearsing = self.train_function, True
        try:
            yield
        finally:
            self.train_function, self._is_rehearsing = function, False

    def _add_noise(self, totals: list[sums.Sum]) -> list[sums.Sum]:
        dense = [sums.dense(*pair) for pair in zip(totals, self.trainable_variables, strict=True)]
        if tf.get_static_value(tf.distribute.get_replica_context().replica_id_in_sync_group):
            return dense  # Only the first replica's noise counts.
        noise = self._noise([variable.shape for variable in self.trainable_variables])
        return [total + tf.cast(part, total.dtype) for total, part in zip(dense, noise, strict=True)]

    def _denominator(self, total: Any) -> Any:
        return self._fixed_denominator or super()._denominator(total)

    def _microbatch_ids(self, positions: tf.Tensor, total: Any) -> tf.Tensor:
        return draws.microbatch_ids(self._randomness, tf.size(positions), self.microbatches)

    def _example_seeds(self, examples: Any) -> tf.Tensor:
        return draws.example_seeds(self._randomness, examples)

    def _update_state(self, x: Any) -> None:
        """From one blank example, so that not even the batch's size can reach the state."""
        super()._update_state(each(lambda part: tf.zeros([1, *dims(part)[1:]], part.dtype), x))

    def _check_settings(self) -> None:
        """They are plain attributes, which may be changed between steps."""
        if self.noise_multiplier is None and self.target_epsilon is None:
            raise DsourceError("Give noise_multiplier, or target_epsilon to have the noise chosen, or both.")
        if self.noise_multiplier is not None:
            self.noise_multiplier = settings.checked_noise(self.noise_multiplier)
        if self.target_epsilon is not None:
            self.target_epsilon = settings.checked_positive("target_epsilon", self.target_epsilon)
        if self.microbatches is not None:
            self.microbatches = settings.checked_count("microbatches", self.microbatches, least=1)
        self.clip_norm = settings.checked_positive("clip_norm", self.clip_norm)
        self.delta = settings.checked_delta(self.delta)
        settings.checked_accountant(self.accountant)
        refusals.check_strategy(self.distribute_strategy)
        refusals.check_optimizer(getattr(self, "optimizer", None))

    def get_config(self) -> dict[str, Any]:
        """Holds no seed, and no ledger: that belongs to the weights."""
        if global_state.get_global_attribute("use_legacy_config"):
            raise DsourceError("The legacy .h5 format would lose the privacy ledger. Save to .keras or .weights.h5.")
        options = ("noise_multiplier", "target_epsilon", "delta", "accountant")
        return {**super().get_config(), **{name: getattr(self, name) for name in options}}

    def load_weights(self, filepath: Any, *args: Any, **kwargs: Any) -> None:
        super().load_weights(filepath, *args, **kwargs)
        # Keras reads other formats without calling `load_own_variables`.
        if not str(filepath).endswith((".keras", ".weights.h5", ".weights.json")):
            Ledger(self.network).end_guarantee("no-ledger")

    def set_state_tree(self, state_tree: dict[str, Any]) -> None:
        """A state tree, such as an Orbax checkpoint holds, has no ledger, so its weights end the guarantee."""
        if state_tree.get("trainable_variables"):
            Ledger(self.network).end_guarantee("no-ledger")
        super().set_state_tree(state_tree)

    def save_own_variables(self, store: Any) -> None:
        store[_LEDGER_KEY] = np.frombuffer(Ledger(self.network).to_json().encode(), np.uint8)

    def load_own_variables(self, store: Any) -> None:
        if _LEDGER_KEY in store.keys():  # noqa: SIM118 (Keras' stores have no `in`)
            Ledger(self.network).merge_json(np.asarray(store[_LEDGER_KEY]).tobytes())
        else:
            Ledger(self.network).end_guarantee("no-ledger")


class _LedgerState(tf.train.experimental.PythonState):
    def __init__(self, network: keras.Model) -> None:
        self._network = network

    def serialize(self) -> str:
        return Ledger(self._network).to_json()

    def deserialize(self, string_value: str | bytes) -> None:
        Ledger(self._network).merge_json(string_value)


def _ahead_of(callbacks: Any, *own: keras.callbacks.Callback) -> Any:
    if not isinstance(callbacks, keras.callbacks.CallbackList):
        return [*own, *keras.tree.flatten(callbacks or [])]
    joined = copy.copy(callbacks)
    joined.callbacks = [*own, *callbacks.callbacks]
    return joined
