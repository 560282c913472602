"""Chooses a private run's `Encoding`. What it needs to know of the examples, it estimates with noise."""

import collections
import dataclasses
import math
from collections.abc import Hashable, Iterable, Sequence

import numpy as np

from dsource import DsourceError, Spec
from dsource.models.privacy import statistics
from dsource.models.privacy.column_encoder import ColumnEncoder, numbers_in
from dsource.models.privacy.encoding import (
    DirectionEncoder,
    Encoding,
    LabelEncoder,
    LabelForm,
    amounts_of,
    as_number,
)
from dsource.models.privacy.ledger import Record
from dsource.models.privacy.picture_encoder import SIDE, PictureEncoder
from dsource.models.privacy.randomness import Randomness
from dsource.models.training import people
from dsource.models.training.private_source import RawExamples
from dsource.sources import names
from dsource.sources.encoding import EncodableSource
from dsource.sources.indexed import RowSource
from dsource.sources.values import spelling

# Keys that examples vote with, beside the names of their classes.
_SEVERAL, _DECIMAL_COMMA = ("several classes",), ("decimal comma",)
_ONE_FLAG, _FLAGS, _VECTOR = ("one flag",), ("any flags",), ("other numbers",)
_MOST_KEYS = 10
_SHARE_OF_DELTA = 0.1
_MOST_NUMBERS_AS_CLASSES = 20
_MOST_COLUMNS = 200  # A longer vector is taken for an embedding or a signal.
_LEAST_SIDE = 16


class Study:
    """Looks at the training examples. `records` are the steps that this takes, for the network's ledger.

    Args:
        units: A number for each example's unit of privacy.
        whole_noise: The noise multiplier of a single step that would spend the run's whole budget.
    """

    def __init__(self, raw: RawExamples, units: np.ndarray, unit: str, whole_noise: float, delta: float) -> None:
        self._raw, self._units, self._unit, self._whole_noise, self._delta = raw, units, unit, whole_noise, delta
        self._population, self._randomness = int(units.max()) + 1, Randomness()
        self.records: list[Record] = []

    def encoding(self, *, is_linear: bool, is_compiled: bool) -> Encoding:
        """`is_linear` asks for features that a linear model can use. A model that `is_compiled` knows its task."""
        features = self._feature_encoder(is_linear)
        has_votes = self._raw.is_table and not self._raw.is_text_files and "decimal" not in self._raw.given
        label_keys = self._label_keys(is_compiled)
        commas = self._comma_votes() if has_votes else None
        common = self._common_keys(label_keys, commas)
        decimal = "," if _DECIMAL_COMMA in common else str(self._raw.given.get("decimal") or ".")
        label = self._label_encoder(common, label_keys is not None, is_compiled)

        numbers: dict[str | None, np.ndarray] = {}
        if isinstance(features, ColumnEncoder) and not self._raw.is_text_files:
            cells = features.cells_of(self._raw.features())
            numbers |= {key: numbers_in(own, decimal) for key, own in cells.items() if key not in features.as_words}
        if label and label.form == "quantity":
            numbers[None] = amounts_of(self._raw.label_names(decimal))
        scales = self._scales(numbers)
        if None in numbers:
            if None not in scales:
                raise self._too_few_error()
            label = LabelEncoder("quantity", scale=scales.pop(None))
        if isinstance(features, ColumnEncoder):
            features = dataclasses.replace(features, decimal=decimal, scales={str(key): scales[key] for key in scales})
        return Encoding(features, label)

    # Features, from names, shapes and types alone

    def _feature_encoder(self, is_linear: bool) -> ColumnEncoder | PictureEncoder | DirectionEncoder | None:
        raw, spec = self._raw, self._raw.specs[0]
        if raw.is_table:
            left_out = {self._unit, *(raw.layout.label.keys if raw.layout.label else ())}
            is_listed = "feature_key" in raw.given
            columns = [key for key in raw.cells if key not in left_out and (is_listed or not people.is_id(key))]
            if not columns:
                raise DsourceError("The table has no columns beside its label and ids. Name some with feature_key.")
            kinds = raw.given.get("kinds", {})
            as_words = tuple(key for key in columns if kinds.get(key) in ("category", "text"))
            return ColumnEncoder(tuple(sorted(columns)), as_words=as_words)
        if isinstance(raw.source, EncodableSource) and not set(raw.layout.features.values()) <= {"picture", "text"}:
            raise DsourceError(
                "With encode=false a table's categories are numbered, and its gaps filled, from all its rows, so no "
                "guarantee would hold. Leave the option out."
            )
        if not is_linear or not has_linear_features(raw):
            return None
        if len(spec.shape) > 1 and min(spec.shape[:2]) >= _LEAST_SIDE and spec.shape[2:] in ((), (1,), (3,), (4,)):
            return PictureEncoder(min(SIDE, max(spec.shape[:2]) // 4 * 4), 3 if spec.shape[2:] > (1,) else 1)
        size = math.prod(spec.shape)
        if size > _MOST_COLUMNS:
            return DirectionEncoder(size)
        return ColumnEncoder(tuple(map(str, range(size))))

    def _comma_votes(self) -> np.ndarray:
        """Return which rows have a cell that is a number with a decimal comma only."""
        columns = self._raw.cells.values()
        return np.any([np.isfinite(numbers_in(own, ",")) & np.isnan(numbers_in(own, ".")) for own in columns], 0)

    # Labels

    def _label_keys(self, is_compiled: bool) -> Sequence[Iterable[Hashable]] | None:
        """Return what each example votes for, or None if all about the labels is public."""
        raw, spec = self._raw, self._raw.specs[1]
        chosen = raw.layout.chosen_by_data if raw.layout else ()
        is_declared = bool(getattr(spec, "class_names", None)) and "class_names" not in chosen
        if not isinstance(spec, Spec) or len(spec.shape) > 1 or None in spec.shape:
            if "class_names" in chosen and raw.layout.task in ("masks", "boxes"):
                raise DsourceError("The classes would be taken from the data. Give --set class_names=A,B.")
            if spec is not None and not is_compiled:
                raise DsourceError("No loss can be chosen privately for such labels. Give a compiled model as --model.")
            return None
        is_numbered_by_data = "class_names" in chosen and not _counts_from_zero(spec.class_names or ())
        is_as_stored = not is_numbered_by_data and not isinstance(raw.source, RowSource)
        if is_compiled and is_as_stored:
            return None
        if spec.shape not in ((), (1,)) and is_as_stored and not raw.given.get("one_hot"):
            return None if "class_names" in raw.given else [[_form_of_row(row)] for row in raw.labels]
        if is_declared or _is_declared_quantity(raw):
            return None
        return [[*own, *[_SEVERAL] * (len(own) != 1)] for own in raw.label_names()]

    def _label_encoder(self, common: dict[Hashable, float], has_voted: bool, is_compiled: bool) -> LabelEncoder | None:
        spec = self._raw.specs[1]
        if not has_voted:
            is_scaled = _is_declared_quantity(self._raw) and (self._raw.is_table or not is_compiled)
            return LabelEncoder("quantity") if is_scaled else None
        if _VECTOR in common:
            return None
        for vote, row_form in ((_FLAGS, "multi-hot"), (_ONE_FLAG, "one-hot")):
            if vote in common:
                return LabelEncoder(row_form, tuple(map(str, range(spec.shape[0]))))  # type: ignore[arg-type]
        counts = {key: count for key, count in common.items() if isinstance(key, str)}
        if self._are_quantities(counts):
            return LabelEncoder("quantity")
        # Of the spellings of one class, the commonest stands for all.
        found = list({spelling(name) if len(name) > 1 else name: name for name in reversed(counts)}.values())
        if len(found) < 2:
            raise self._too_few_error()
        form: LabelForm = "one-hot" if self._raw.given.get("one_hot") else "classes"
        if _SEVERAL in common or self._raw.given.get("task") == "multi_label":
            form = "multi-hot"
        return LabelEncoder(form, _in_order(found))

    def _are_quantities(self, counts: dict[str, float]) -> bool:
        raw, numbers = self._raw, [as_number(name) for name in counts]
        if raw.given.get("task") in ("classes", "multi_label") or any(map(math.isnan, numbers)):
            return False
        if sum(counts.values()) < 0.5 * self._population or not all(number.is_integer() for number in numbers):
            return True
        if not raw.is_table or any(names.plain(key) in ("label", "class") for key in raw.layout.label.keys):
            return False
        return len(numbers) > _MOST_NUMBERS_AS_CLASSES

    def _too_few_error(self) -> DsourceError:
        return DsourceError(
            f"{self._population:,} {self._unit}s are too few for their labels to show above the noise. Name the "
            "classes with --set class_names=A,B or Spec(class_names=...), which makes them public, or raise --epsilon."
        )

    # The steps that cost privacy

    def _common_keys(
        self, keys: Sequence[Iterable[Hashable]] | None, commas: np.ndarray | None
    ) -> dict[Hashable, float]:
        if keys is None and commas is None:
            return {}
        of_units: dict[int, list[Hashable]] = collections.defaultdict(list)
        for unit, own in zip(self._units.tolist(), keys or (), strict=False):
            of_units[unit] += own
        for unit in self._units[commas].tolist() if commas is not None else ():
            of_units[unit].append(_DECIMAL_COMMA)
        # A class of one example in a hundred shows, unless that would take more than a third of the budget.
        noise = self._noise(self._population / 500, steps=1, most_share=0.6 if keys else 0.15)
        delta = _SHARE_OF_DELTA * self._delta
        self._spend("the classes" if keys else "the decimal mark", noise, 1, delta)
        return statistics.common_keys(of_units.values(), noise, delta, self._randomness, _MOST_KEYS)

    def _scales(self, numbers: dict[str | None, np.ndarray]) -> dict[str | None, tuple[float, float]]:
        if not numbers:
            return {}
        steps = statistics.MOMENT_STEPS
        noise = self._noise(self._population / (150 * math.sqrt(len(numbers))), steps=steps, most_share=0.4)
        self._spend("the scales of numbers", noise, steps)
        moments = statistics.noisy_moments(
            np.column_stack(list(numbers.values())), noise, self._randomness, self._units
        )
        scales = zip(numbers, moments.means.tolist(), moments.deviations.tolist(), strict=True)
        return {key: (mean, deviation) for key, mean, deviation in scales if math.isfinite(mean)}

    def _noise(self, enough: float, *, steps: int, most_share: float) -> float:
        """Return the noise that is little `enough`, if its cost allows. Shares of the budget add up as squares."""
        whole = self._whole_noise * math.sqrt(steps)
        return float(f"{np.clip(enough, whole / most_share, whole / 0.15):.3g}")

    def _spend(self, purpose: str, noise: float, steps: int, delta: float = 0.0) -> None:
        self.records.append(
            Record(1.0, noise, steps, purpose=purpose, delta=delta, unit=self._unit, population=self._population)
        )


def has_linear_features(raw: RawExamples) -> bool:
    """Return whether there is an encoder for the features, after which a linear model does best."""
    spec = raw.specs[0]
    is_numbers = isinstance(spec, Spec) and spec.layout == "dense" and spec.dtype.kind in "biuf"
    return raw.is_table or (raw.reads_apart and is_numbers)


def _is_declared_quantity(raw: RawExamples) -> bool:
    spec = raw.specs[1]
    if not isinstance(spec, Spec) or spec.shape not in ((), (1,)):
        return False
    if raw.layout is None:
        return spec.value_range == (-math.inf, math.inf)
    return raw.given.get("task") == "regression"


def _counts_from_zero(class_names: Sequence[str]) -> bool:
    return all(name == str(number) for number, name in enumerate(class_names))


def _form_of_row(row: np.ndarray) -> tuple[str]:
    if not np.isin(row, (0, 1)).all():
        return _VECTOR
    return _ONE_FLAG if row.sum() == 1 else _FLAGS


def _in_order(found: list[str]) -> tuple[str, ...]:
    """Sort the names. Class numbers keep their places, so that an output's place is its class."""
    if not all(name.isdecimal() for name in found):
        return tuple(sorted(found))
    highest = max(map(int, found))
    if highest < 2 * len(found) + 10:
        return tuple(map(str, range(highest + 1)))
    return tuple(sorted(found, key=int))
