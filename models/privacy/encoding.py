"""All that turns raw examples into what a privately trained network takes. It is saved with the model.

Every part is public: the user gave it, it takes nothing from the examples, or it was estimated with noise.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Literal, Self

import numpy as np
import pydantic

from dsource.keras_compat import Config
from dsource.models.privacy.column_encoder import INTERCEPT, ColumnEncoder
from dsource.models.privacy.picture_encoder import PictureEncoder
from dsource.nest import Element
from dsource.sources.values import spelling
from dsource.spec import Spec

LabelForm = Literal["classes", "one-hot", "multi-hot", "quantity"]


@dataclasses.dataclass(frozen=True)
class DirectionEncoder:
    """Scales each example's `size` numbers to unit length, which needs to know nothing of their range."""

    size: int

    @property
    def width(self) -> int:
        return self.size + 1

    def __call__(self, arrays: Element) -> np.ndarray:
        rows = np.nan_to_num(np.asarray(arrays, np.float64).reshape(-1, self.size), posinf=0, neginf=0)
        rows = rows / np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), 1e-30)
        return np.column_stack([rows, np.full(len(rows), INTERCEPT)]).astype(np.float32)


@dataclasses.dataclass(frozen=True)
class LabelEncoder:
    """Numbers the labels by `class_names`, or standardizes them by `scale`: a mean and a deviation."""

    form: LabelForm
    class_names: tuple[str, ...] = ()
    scale: tuple[float, float] = (0.0, 1.0)

    @property
    def spec(self) -> Spec:
        if self.form == "quantity":
            return Spec((), "float32", value_range=(-math.inf, math.inf))
        if self.form == "classes":
            return Spec((), "int64", class_names=self.class_names)
        shape = (len(self.class_names),)
        return Spec(shape, "float32", class_names=self.class_names, multi_hot=self.form == "multi-hot")

    def __call__(self, names: Sequence[tuple[str, ...]]) -> tuple[np.ndarray, np.ndarray]:
        """Return the labels, and weights that are 0 where an example's class is not among those known."""
        if self.form == "quantity":
            amounts = (amounts_of(names) - self.scale[0]) / self.scale[1]
            is_known = np.isfinite(amounts)
            return np.where(is_known, amounts, 0).astype(np.float32), is_known.astype(np.float32)
        numbers = {spelling(name): number for number, name in enumerate(self.class_names)}
        numbers |= {name: number for number, name in enumerate(self.class_names)}
        known = {own: [numbers.get(name, numbers.get(spelling(name), -1)) for name in own] for own in set(names)}
        if self.form == "multi-hot":
            rows = {own: np.isin(range(len(self.class_names)), found) for own, found in known.items()}
            return np.array([rows[own] for own in names], np.float32), np.ones(len(names), np.float32)
        labels = np.array([max(known[own], default=-1) for own in names], np.int64)
        weights, labels = (labels >= 0).astype(np.float32), np.maximum(labels, 0)
        if self.form == "one-hot":
            return (labels[:, None] == np.arange(len(self.class_names))).astype(np.float32), weights
        return labels, weights


def amounts_of(names: Sequence[tuple[str, ...]]) -> np.ndarray:
    return np.array([as_number(own[0]) if len(own) == 1 else math.nan for own in names])


def as_number(name: str) -> float:
    try:
        return float(name)
    except ValueError:
        return math.nan


@dataclasses.dataclass(frozen=True)
class Encoding:
    """A part that is None is passed on as the source gives it."""

    features: ColumnEncoder | PictureEncoder | DirectionEncoder | None = None
    label: LabelEncoder | None = None

    def is_raw(self, x: Element) -> bool:
        """Return whether these features have yet to be encoded."""
        shape = tuple(getattr(x, "shape", ()))
        return self.features is not None and shape[1:] != (self.features.width,)

    def encoded(self, x: Element) -> np.ndarray:
        assert self.features is not None
        return dense(self.features(x))

    def in_label_units(self, outputs: Element) -> Element:
        if self.label is None or self.label.form != "quantity":
            return outputs
        mean, deviation = self.label.scale
        return outputs * deviation + mean

    def to_config(self) -> Config:
        return dataclasses.asdict(self)

    @classmethod
    def from_config(cls, config: Config) -> Self:
        return pydantic.TypeAdapter(cls).validate_python(config)


def dense(rows: Element) -> np.ndarray:
    return rows.toarray() if hasattr(rows, "toarray") else rows
