"""Sets a private run up from public facts alone: its unit, its settings, its encoding and its network's shape."""

import dataclasses
import math
from collections.abc import Callable

import keras
import numpy as np

from dsource import DsourceError, Mode, Spec, elements, nest
from dsource.errors import NoRandomAccessError
from dsource.explain import printable
from dsource.inputs import Source
from dsource.models.data_sample import DataSample
from dsource.models.privacy import settings as privacy_settings
from dsource.models.privacy.accounting import Budget
from dsource.models.privacy.encoding import Encoding
from dsource.models.privacy.ledger import Ledger, Record
from dsource.models.privacy.sampling import numbered_groups
from dsource.models.training import people
from dsource.models.training.private_source import PrivateData, RawExamples, open_raw
from dsource.models.training.private_study import Study, has_linear_features
from dsource.models.training.settings import DEFAULT_BATCH_SIZE, Settings
from dsource.nest import Element
from dsource.sources import names

# Few steps on large batches suit a linear model: 25 epochs of 8 steps, unless the batches would be larger than this.
_LINEAR_STEPS, _STEPS_IN_EPOCH, _LARGEST_BATCH = 200, 8, 8192
# An encoded row has about unit length, so this clips an example whose class is given less than about half.
_LINEAR_CLIP_NORM = 0.5
# The deviation that all the noise together leaves in each weight. From 0.4 to 1.6 accuracy varied little.
_NOISE_IN_WEIGHTS = 0.8
# Beyond these rates, momentum makes a linear model swing.
_MOST_FOR_CLASSES, _MOST_FOR_QUANTITY = 40.0, 1.0
_NETWORK_EPOCHS, _NETWORK_STEPS_IN_EPOCH, _LARGEST_NETWORK_BATCH = 10, 32, 1024


@dataclasses.dataclass(frozen=True)
class PrivateRun:
    settings: Settings
    data: PrivateData
    groups: np.ndarray | None
    records: list[Record]
    """The steps that choosing the encoding took."""

    def sample(self) -> DataSample:
        """Return what the network and its loss are chosen by. Its examples are made up."""
        source, _ = self.data.choose(Mode.TRAIN, None)
        features, labels, _ = elements.unpack(source.example_spec)  # type: ignore[attr-defined]
        first_x, first_y, _ = elements.unpack(source.get_examples(Mode.TRAIN, [0]))  # type: ignore[attr-defined]
        if self.data.encoding.label is None and isinstance(labels, Spec) and labels.shape and not labels.class_names:
            labels = dataclasses.replace(labels, value_range=(-math.inf, math.inf))
        # Text stays, since a lookup may refuse any other. No choice rests on it.
        x, y = nest.map_structure(
            lambda part: part if part.dtype.hasobject else np.zeros_like(part), (first_x, first_y)
        )
        rows = [_made_up_labels(spec) for spec in nest.flatten(labels)]
        is_open = any(None in spec.shape for spec in nest.flatten(features))
        return DataSample(features, is_open, labels, (x, y), rows, is_whole_epoch=True)

    def enter(self, model: keras.Model) -> None:
        """Give a PrivateModel the encoding and the unit, and charge it for them."""
        model.encoding = self.data.encoding
        if self.groups is not None and self.settings.privacy_unit:
            model._name_of_groups = self.settings.privacy_unit
        for record in self.records:
            Ledger(model.network).add(record)


def set_up(
    settings: Settings,
    source: Source,
    own_model: keras.Model | None,
    encoding: Encoding | None,
    groups: Element,
    say: Callable[[str], None],
) -> PrivateRun | None:
    """Return the run, or None if the data is a stream. An earlier `encoding` is kept, and costs nothing more."""
    may_be_linear = own_model is None and settings.model in (None, "linear") and not settings.shapes_mlp
    try:
        raw = open_raw(source, Mode.TRAIN, shrinks_pictures=may_be_linear)
    except NoRandomAccessError:
        return None
    groups = _groups(raw, settings.privacy_unit) if groups is None else numbered_groups(groups, raw.length)
    units = np.arange(raw.length) if groups is None else groups
    population = int(units.max()) + 1
    is_linear = may_be_linear and has_linear_features(raw)
    settings = _with_sizes(settings, population, is_linear)
    delta = settings.delta or privacy_settings.default_delta(population)
    whole_noise = _whole_noise(settings, population, delta)

    records = []
    if encoding is None:
        unit = privacy_settings.ROW if groups is None else settings.privacy_unit or privacy_settings.GROUP
        study = Study(raw, units, unit, whole_noise, delta)
        encoding = study.encoding(is_linear=is_linear, is_compiled=bool(getattr(own_model, "compiled", False)))
        records = study.records
        _say_what_was_found(encoding, say)
    if is_linear:
        settings = settings.over(Settings(lr=_linear_rate(settings, population, whole_noise, encoding)))
    return PrivateRun(settings, PrivateData(source, encoding, raw), groups, records)


def _groups(raw: RawExamples, unit: str | None) -> np.ndarray | None:
    if not hasattr(raw.source, "cells"):
        if unit not in (None, *people.EACH_ROW):
            raise DsourceError("--privacy-unit names a column of a table. For other data, pass groups= to fit.")
        return None
    if "feature_key" not in raw.given:
        return people.groups_of(raw.cells, unit)
    return people.groups_of(raw.source.reopened(feature_key=None).cells(raw.mode).columns, unit)


def _with_sizes(settings: Settings, population: int, is_linear: bool) -> Settings:
    if not is_linear:
        batch_size = int(np.clip(population // _NETWORK_STEPS_IN_EPOCH, DEFAULT_BATCH_SIZE, _LARGEST_NETWORK_BATCH))
        return settings.over(Settings(batch_size=min(batch_size, population), epochs=_NETWORK_EPOCHS, clip_norm=1.0))
    batch_size = settings.batch_size or min(math.ceil(population / _STEPS_IN_EPOCH), _LARGEST_BATCH)
    epochs = max(2, round(_LINEAR_STEPS * min(batch_size / population, 1 / _STEPS_IN_EPOCH)))
    return settings.over(Settings(model="linear", batch_size=batch_size, epochs=epochs, clip_norm=_LINEAR_CLIP_NORM))


def _steps(settings: Settings, population: int) -> float:
    assert settings.epochs and settings.batch_size
    return settings.epochs * (settings.steps_per_epoch or population / settings.batch_size)


def _whole_noise(settings: Settings, population: int, delta: float) -> float:
    """Return about the noise multiplier of one step on all the data that costs what the whole run does."""
    if settings.epsilon is not None:
        return Budget(settings.epsilon, delta, "pld").least_noise(sampling_rate=1.0, steps=1, microbatched=False)
    assert settings.noise_multiplier and settings.batch_size
    return settings.noise_multiplier * population / (settings.batch_size * math.sqrt(_steps(settings, population)))


def _linear_rate(settings: Settings, population: int, whole_noise: float, encoding: Encoding) -> float:
    """Return the learning rate at which the noise of all steps adds up to `_NOISE_IN_WEIGHTS`."""
    assert settings.clip_norm
    momentum = 0.9 if settings.momentum is None else settings.momentum
    noise_at_rate_one = settings.clip_norm * whole_noise * _steps(settings, population) / population / (1 - momentum)
    is_quantity = encoding.label is not None and encoding.label.form == "quantity"
    rate = min(_NOISE_IN_WEIGHTS / noise_at_rate_one, _MOST_FOR_QUANTITY if is_quantity else _MOST_FOR_CLASSES)
    return float(f"{rate:.3g}")


def _say_what_was_found(encoding: Encoding, say: Callable[[str], None]) -> None:
    if encoding.label and encoding.label.class_names:
        found = encoding.label.class_names
        say(
            f"{len(found):,} classes show above the noise: {printable(names.listed(found, 12))}. Examples of any other "
            "are neither learnt nor measured. To keep all, name them with --set class_names=A,B."
        )


def _made_up_labels(spec: Spec) -> np.ndarray:
    """Return rows from which the task is told just as the spec declares it."""
    if spec.class_names and (spec.one_hot or spec.multi_hot):
        return np.eye(2, len(spec.class_names), dtype=spec.dtype)
    if spec.class_names or spec.dtype.kind != "f":
        return np.array([[0], [max(1, len(spec.class_names or ()) - 1)]])
    return np.full((2, (spec.shape or (1,))[-1] or 1), 1.5)
