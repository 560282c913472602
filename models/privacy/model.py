"""A Keras model that trains with differential privacy, and knows what it has spent."""

import contextlib
import json
import math
import warnings
from collections.abc import Callable, Iterator, MutableMapping, Sequence
from typing import Any, Self

import keras
import numpy as np

from dsource import DataSource, DsourceError, Mode, elements, keras_compat, nest
from dsource.keras_compat import Config, Logs
from dsource.models.backend import (
    CheckpointText,
    SampledStep,
    check_private_devices,
    epoch_for_keras,
    own_errors_unwrapped,
)
from dsource.models.per_example_model import PerExampleModel
from dsource.models.privacy import adapting, settings
from dsource.models.privacy.accounting import LedgerEntry, total_epsilon
from dsource.models.privacy.callbacks import Callbacks, in_place_of, listed
from dsource.models.privacy.encoding import Encoding, dense
from dsource.models.privacy.ledger import REASONS, Ledger
from dsource.models.privacy.randomness import Randomness
from dsource.models.privacy.sampled_fit import SampledFit
from dsource.models.privacy.sampling import (
    KERAS_BATCH_SIZE,
    ClassWeight,
    PoissonSampler,
    examples_of_arrays,
    examples_of_source,
    preprocessed_examples,
)
from dsource.models.step import preprocessing
from dsource.models.step.recipe import PrivateRecipe
from dsource.models.step.wrapper import overrides
from dsource.nest import Element
from dsource.pipeline.python.batches import as_batches

_LEDGER_KEY = "privacy_ledger"
_ENCODED_AT_ONCE = 4096


@keras.saving.register_keras_serializable(package="dsource")
class PrivateModel(PerExampleModel):
    """Trains `network` by DP-SGD on Poisson batches that it samples itself.

    Each step clips the gradient of each example to `clip_norm`, sums, adds Gaussian noise of deviation
    `clip_norm × noise_multiplier`, and divides by the expected batch size. With `microbatches`, it clips the mean
    gradients of that many random groups and divides by their number.

    Guarantee:
        All that the model saves, after any of its steps, is together (`epsilon()`, `delta`)-differentially private
        for adding or removing one `privacy_unit`: an example, or a group. Their number counts as public. The exact
        training metrics in the logs are for your eyes only.

    Args:
        noise_multiplier: If None, the first `fit` sets it to the least that keeps its epochs within `target_epsilon`.
        target_epsilon: A budget for the network's whole history. Training stops before it is passed.
        delta: By default a tenth of 1 / the number of units, and at most 1e-5.
        public_statistics: The names of layers whose vocabulary or statistics come from public data, or True for all.
            Any other layer that was adapted is refused, unless `private_adapt` did it.
        accountant: `pld` or `rdp`.
        seed: For tests. It fixes the batches and the noise, and so ends the guarantee. No other seed has any effect.
        **kwargs: `method`, `memory_limit` and `name`, as for `PerExampleModel`.
    """

    clip_norm: float
    train_function: object
    _is_private = True
    _is_rehearsing = False
    encoding = Encoding()
    """What `dsource train` chose for the data. With it, `predict` and a call take raw rows, texts or pictures."""
    _population = 0  # of the latest `fit`
    _name_of_groups = settings.GROUP

    def __init__(
        self,
        network: keras.Model,
        *,
        clip_norm: float,
        noise_multiplier: float | None = None,
        target_epsilon: float | None = None,
        delta: float | None = None,
        public_statistics: bool | Sequence[str] = False,
        accountant: str = "pld",
        microbatches: int | None = None,
        seed: int | None = None,
        **kwargs: Any,
    ) -> None:
        clip_norm = settings.checked_positive("clip_norm", clip_norm)
        super().__init__(network, clip_norm=clip_norm, microbatches=microbatches, **kwargs)
        self.noise_multiplier, self.target_epsilon = noise_multiplier, target_epsilon
        self.delta, self.accountant = delta, accountant
        self.public_statistics = [public_statistics] if isinstance(public_statistics, str) else public_statistics
        self._randomness = Randomness(None if seed is None else settings.checked_count("seed", seed))
        self._sampled_step: SampledStep | None = None
        self._ledger_in_tf_checkpoints = CheckpointText(
            lambda: Ledger(network).to_json(), lambda text: Ledger(network).merge_json(text)
        )
        self._check_settings()
        Ledger(network).weights.start()

    @property
    def delta(self) -> float:
        if self._delta is not None:
            return self._delta
        return settings.default_delta(self._population or Ledger(self.network).population())

    @delta.setter
    def delta(self, value: float | None) -> None:
        self._delta = None if value is None else settings.checked_delta(value)

    @property
    def privacy_unit(self) -> str:
        """What the guarantee protects: "example", "group", or the column that named the groups."""
        return next(iter(Ledger(self.network).units()), settings.ROW)

    @property
    def ledger(self) -> tuple[LedgerEntry, ...]:
        """The network's private steps, oldest first, with their `sampling_rate`, `noise_multiplier` and `purpose`."""
        return Ledger(self.network).entries()

    @property
    def no_guarantee(self) -> str | None:
        """Why the weights have no guarantee, or None while they have one."""
        reasons = Ledger(self.network).reasons_for_no_guarantee()
        if self.ledger:
            adapted = adapting.unaccounted_layers(self.network, self.public_statistics)
            reasons += [f"{layer.name!r} holds what adapt() may have taken from the data" for layer in adapted]
        if len(Ledger(self.network).units()) > 1:
            reasons.append("its layers were trained with different units of privacy")
        return "; ".join(REASONS.get(reason, reason) for reason in reasons) or None

    def epsilon(self, *, delta: float | None = None) -> float:
        """Return what all steps so far have spent, by default at the model's `delta`. Infinite without a guarantee."""
        delta = settings.checked_delta(self.delta if delta is None else delta)
        accountant = settings.checked_accountant(self.accountant)
        if self.no_guarantee:
            return math.inf
        return total_epsilon(self.ledger, delta, accountant)

    @property
    def class_names(self) -> tuple[str, ...] | None:
        """The class of each output, if `dsource train` chose the classes."""
        return (self.encoding.label and self.encoding.label.class_names) or None

    def __call__(self, inputs: Element, *args: object, **kwargs: object) -> Element:
        if not self.encoding.is_raw(inputs):
            return super().__call__(inputs, *args, **kwargs)
        return self.encoding.in_label_units(super().__call__(self.encoding.encoded(inputs), *args, **kwargs))

    def predict(self, x: Element, *args: object, **kwargs: object) -> Element:
        """Predict as Keras does. For raw examples, a quantity comes in the label's own unit."""
        is_data_set = elements.is_tf_dataset(x) or elements.is_py_dataset(x) or isinstance(x, Iterator)
        if is_data_set or not self.encoding.features or not self.encoding.is_raw(x):
            return super().predict(x, *args, **kwargs)
        rows, parts = self.encoding.features(x), []
        for start in range(0, rows.shape[0], _ENCODED_AT_ONCE):
            parts.append(self.predict_on_batch(dense(rows[start : start + _ENCODED_AT_ONCE])))
        return self.encoding.in_label_units(np.concatenate(parts))

    def compile(self, *args: object, jit_compile: bool | str = "auto", **kwargs: object) -> None:
        """Compile as Keras does, but without dynamic loss scaling and, on TensorFlow, without XLA."""
        if not self._private_steps_use_xla:
            if jit_compile is True:
                message = "PrivateModel runs without XLA, which would compile anew for each batch size."
                warnings.warn(message, stacklevel=2)
            jit_compile = False
        super().compile(*args, **{**kwargs, "jit_compile": jit_compile, "auto_scale_loss": False})
        _check_optimizer(self.optimizer)

    def compile_from_config(self, config: Config) -> None:
        super().compile_from_config({**config, "jit_compile": "auto"})  # The file may come from the other backend.

    def fit(
        self,
        x: Element = None,
        y: Element = None,
        batch_size: int | None = None,
        epochs: int = 1,
        verbose: int | str = "auto",
        callbacks: Callbacks = None,
        validation_split: float = 0.0,
        validation_data: Element = None,
        shuffle: bool | str = True,
        class_weight: ClassWeight = None,
        sample_weight: Element = None,
        initial_epoch: int = 0,
        steps_per_epoch: int | None = None,
        *,
        groups: Element = None,
        **options: Any,
    ) -> keras.callbacks.History:
        """Fit as Keras does, but `batch_size` is the expected size, and `x` and `validation_data` may be sources.

        Arrays and sources with `get_examples` are sampled, whatever `shuffle` says. Anything else is trained on in
        the batches that it comes in, and ends the guarantee. Each epoch's logs gain `epsilon`.

        `groups` has one id for each row, such as that of a person. Whole groups are then sampled, `batch_size` counts
        groups, the mean gradient of each is clipped, and the guarantee is for adding or removing a group of any size.
        """
        keras_compat.require_compiled(self, "fit")
        self._check_settings()
        adapted = adapting.unaccounted_layers(self.network, self.public_statistics)
        if adapted:
            raise adapting.adapted_error(adapted)
        if batch_size is not None:
            batch_size = settings.checked_count("batch_size", batch_size, least=1)
        if groups is not None and (validation_split or self.microbatches):
            raise DsourceError("groups cannot go with validation_split or microbatches, which would split a group.")
        size, validates_on_training_data = batch_size or KERAS_BATCH_SIZE, _overlaps(x, validation_data)
        if isinstance(validation_data, DataSource):
            validation_data = _eval_batches(validation_data, options.get("validation_batch_size") or size)
        are_raw = preprocessing.has_preprocessor(self.network)
        if are_raw:
            x, y, sample_weight = preprocessing.as_arrays((x, y, sample_weight))
        examples, arrays = None, (x, y, sample_weight)
        if isinstance(x, DataSource):
            if y is not None or sample_weight is not None or validation_split:
                raise DsourceError("A source brings its own labels, weights and eval mode. Pass only the source.")
            examples = examples_of_source(x, class_weight, has_groups=groups is not None)
            if examples is None:
                x, shuffle = x.get_inputs(Mode.TRAIN, size), False
        elif x is not None and keras_compat.are_arrays(arrays):
            if validation_split and validation_data is None:
                arrays, validation_data = keras_compat.split_for_validation(arrays, validation_split)
            examples = examples_of_arrays(arrays, class_weight, are_raw=are_raw)
        elif x is None or y is not None or sample_weight is not None:
            raise DsourceError("Give fit a source, a data set, or only arrays. Convert lists with np.asarray.")

        options |= {"epochs": epochs, "verbose": verbose, "initial_epoch": initial_epoch}
        options["validation_data"] = validation_data
        log_epsilon = _LogEpsilon(self.epsilon)
        if examples is None:
            if groups is not None:
                raise DsourceError("groups needs data that can be sampled: arrays, or a DataSource with get_examples.")
            self._check_no_target()
            warnings.warn(
                "These batches are not Poisson samples, so the model will have no privacy guarantee. "
                "Pass arrays, or a DataSource with get_examples.",
                stacklevel=2,
            )
            options |= {"class_weight": class_weight, "shuffle": shuffle}
            options |= {"steps_per_epoch": steps_per_epoch, "validation_split": validation_split}
            callbacks = in_place_of(callbacks, [log_epsilon, *listed(callbacks)])
            return super().fit(x, y, batch_size, callbacks=callbacks, **options)

        if are_raw:
            examples = preprocessed_examples(examples, self.network)
        sampler = PoissonSampler(examples, batch_size, self._randomness, groups)
        unit = settings.ROW if groups is None else self._name_of_groups
        self._take_on(unit, sampler.population)
        if overrides(self, PrivateModel, "train_step"):
            raise DsourceError(
                f"{type(self).__name__} overrides train_step, so its steps cannot be accounted for. "
                "Put what it does to each example into the network or the loss."
            )
        steps = SampledFit(
            self,
            sampler,
            self._current_step,
            epochs,
            steps_per_epoch,
            unit=unit,
            validates_on_training_data=validates_on_training_data,
        )
        with own_errors_unwrapped(), steps:
            length = steps.steps_before(1)
            dataset = epoch_for_keras(lambda: sampler.preview(length), examples.first, length)
            callbacks = in_place_of(callbacks, steps.with_callbacks([log_epsilon, *listed(callbacks)]))
            return self._fit_preprocessed(dataset, batch_size=size, shuffle=False, callbacks=callbacks, **options)

    def _take_on(self, unit: str, population: int) -> None:
        """Check that steps on this many of these units can join the ledger."""
        ledger = Ledger(self.network)
        if set(ledger.units()) - {unit}:
            raise DsourceError(
                f"The unit of privacy was {ledger.units()[0]!r} so far, and would now be {unit!r}. Their epsilons do "
                "not add up. Give the same groups to every fit and private_adapt, or build a new network."
            )
        self._population = max(population, ledger.population())
        if self.delta >= 1 / population:
            warnings.warn(
                f"A delta of {self.delta:g} allows giving away one of {population:,} {unit}s outright. "
                f"Choose one well below {1 / population:.1g}, or leave it out.",
                stacklevel=3,
            )

    def _current_step(self, sampler: PoissonSampler, keras_function: object) -> SampledStep:
        """Return the last fit's step, unless what its graph holds has changed. Compiling renews Keras' function."""
        self._check_settings()
        options = self.clip_norm, self.microbatches, self.method, self.run_eagerly, sampler.batch_size
        recipe = self._recipe(sampler.batch_size, sampler.has_groups)
        shapes = nest.map_structure(lambda part: f"{part.dtype}{part.shape}", sampler.first)
        key = keras_function, options, tuple(map(id, self.trainable_variables)), shapes
        if self._sampled_step is None or self._sampled_step.key != key:
            if self.run_eagerly:  # Otherwise tracing does this. The ledger must know the weights before the first step.
                self._plan_step(sampler.examples.first, recipe)
            self._sampled_step = SampledStep(self, recipe, sampler.first, key)
        return self._sampled_step

    def train_step(self, data: Element) -> Logs:
        """Take a clipped, noisy step on the caller's batch, which ends the guarantee. `fit` samples its own."""
        self._check_settings()
        recipe = self._recipe(None)
        self._plan_step(data, recipe)  # A network that is refused keeps its guarantee.
        if not self._is_rehearsing:
            self._check_no_target()
            Ledger(self.network).end_guarantee("stream")
        return self._take_step(data, recipe)

    def _recipe(self, expected_size: int | None, has_groups: bool = False) -> PrivateRecipe:
        return PrivateRecipe(
            self.clip_norm,
            self.microbatches,
            self._randomness,
            lambda: self.noise_multiplier or 0,
            expected_size,
            has_groups,
        )

    @contextlib.contextmanager
    def _rehearsal(self) -> Iterator[None]:
        """Keep steps out of the ledger, for a profiler that puts the weights and the optimizer back afterwards."""
        function, self._is_rehearsing = self.train_function, True
        try:
            yield
        finally:
            self.train_function, self._is_rehearsing = function, False

    def _check_no_target(self) -> None:
        if self.target_epsilon is not None:
            raise DsourceError(
                "A target epsilon cannot be kept on ready-made batches, which are not Poisson samples. Call fit with "
                "arrays or a DataSource with get_examples, or give only a noise multiplier to train without a "
                "guarantee."
            )

    def _check_settings(self) -> None:
        """Check the settings again: they are plain attributes, which may be changed between steps."""
        if self.noise_multiplier is None and self.target_epsilon is None:
            raise DsourceError("Give noise_multiplier, or target_epsilon to have the noise chosen, or both.")
        if self.noise_multiplier is not None:
            self.noise_multiplier = settings.checked_noise(self.noise_multiplier)
        if self.target_epsilon is not None:
            self.target_epsilon = settings.checked_positive("target_epsilon", self.target_epsilon)
        if self.microbatches is not None:
            self.microbatches = settings.checked_count("microbatches", self.microbatches, least=1)
        self.clip_norm = settings.checked_positive("clip_norm", self.clip_norm)
        settings.checked_accountant(self.accountant)
        check_private_devices(self)
        _check_optimizer(getattr(self, "optimizer", None))

    def get_config(self) -> Config:
        """Return the settings, without the seed or the ledger: that belongs to the weights."""
        if keras_compat.is_saving_legacy_h5():
            raise DsourceError("The legacy .h5 format would lose the privacy ledger. Save to .keras or .weights.h5.")
        options = ("noise_multiplier", "target_epsilon", "accountant", "public_statistics")
        config = {**super().get_config(), **{name: getattr(self, name) for name in options}}
        return config | {"delta": self._delta, "encoding": json.dumps(self.encoding.to_config())}

    @classmethod
    def from_config(cls, config: Config, custom_objects: Config | None = None) -> Self:
        options = dict(config)
        encoding = Encoding.from_config(json.loads(options.pop("encoding", "{}")))
        model = super().from_config(options, custom_objects)
        model.encoding = encoding
        return model

    @property
    def layers(self) -> list[keras.Layer]:
        # This is all that Keras asks of a model before it loads a legacy file, which has no ledger, into it.
        if keras_compat.is_loading_legacy_h5():
            Ledger(self.network).load_without_history()
        return super().layers

    def get_state_tree(self, *args: object, **kwargs: object) -> Config:
        """Return the state, as for an Orbax checkpoint. The metrics in it start again, since they have no noise."""
        self.reset_metrics()
        return super().get_state_tree(*args, **kwargs)

    def set_state_tree(self, state_tree: Config) -> None:
        """Set the state, as from an Orbax checkpoint. It has no ledger, so unseen weights end the guarantee."""
        if state_tree.get("trainable_variables"):
            Ledger(self.network).load_without_history()
        super().set_state_tree(state_tree)

    def save_own_variables(self, store: MutableMapping[str, np.ndarray]) -> None:
        store[_LEDGER_KEY] = np.frombuffer(Ledger(self.network).to_json().encode(), np.uint8)

    def load_own_variables(self, store: MutableMapping[str, np.ndarray]) -> None:
        if _LEDGER_KEY in store.keys():  # noqa: SIM118 (Keras' stores have no `in`)
            Ledger(self.network).merge_json(np.asarray(store[_LEDGER_KEY]).tobytes())
        else:
            Ledger(self.network).load_without_history()


class _LogEpsilon(keras.callbacks.Callback):
    def __init__(self, epsilon: Callable[[], float]) -> None:
        super().__init__()
        self._epsilon = epsilon

    def on_epoch_end(self, epoch: int, logs: Logs) -> None:
        logs["epsilon"] = self._epsilon()


def _overlaps(x: Element, validation_data: Element) -> bool:
    """Return whether the validation data is seen to be, or to be cut from, the training arrays."""
    if not isinstance(validation_data, tuple | list):
        return False
    pairs = zip(nest.flatten(x), nest.flatten(validation_data[0]), strict=False)
    return any(a is b or (isinstance(a, np.ndarray) and np.shares_memory(a, b)) for a, b in pairs)


def _eval_batches(source: DataSource, batch_size: int) -> Element:
    """Return the eval mode as data that Keras reads anew in each epoch, whichever iterable the source gives."""
    data = source.get_inputs(Mode.EVAL, batch_size)
    if elements.is_tf_dataset(data) or elements.is_py_dataset(data):
        return data
    batches = as_batches(data, shuffle=False, make_again=lambda: source.get_inputs(Mode.EVAL, batch_size))
    return keras_compat.for_every_epoch(batches, batches.num_batches)


def _check_optimizer(optimizer: keras.Optimizer | None) -> None:
    if isinstance(optimizer, keras.optimizers.LossScaleOptimizer):
        raise DsourceError(
            "PrivateModel cannot use a LossScaleOptimizer, whose scale would follow the data without noise. "
            "Pass the optimizer inside it, with a fixed loss_scale_factor if gradients underflow."
        )
    if getattr(optimizer, "gradient_accumulation_steps", None):
        raise DsourceError(
            "PrivateModel makes one update from each Poisson batch, so it refuses gradient_accumulation_steps. "
            "Raise batch_size instead: a large batch is processed in chunks of memory_limit bytes."
        )
