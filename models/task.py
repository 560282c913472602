"""What the labels ask a network to predict, and the loss that suits it."""

import dataclasses
from typing import TYPE_CHECKING, Literal

import numpy as np

from dsource import DsourceError, Spec
from dsource.models.data_sample import declared_classes

if TYPE_CHECKING:
    import keras

MAX_CLASSES = 100_000
# Outputs given to a network when the labels read so far say little about the rest. Spare ones only cost time.
_SPARE_CLASSES = 100


@dataclasses.dataclass(frozen=True)
class Task:
    kind: Literal["class ids", "one-hot", "binary", "regression"]
    outputs: int
    has_spare_outputs: bool = False

    def loss(self, *, from_logits: bool) -> "keras.losses.Loss":
        import keras

        if self.kind == "class ids":
            return keras.losses.SparseCategoricalCrossentropy(from_logits=from_logits)
        if self.kind == "one-hot":
            return keras.losses.CategoricalCrossentropy(from_logits=from_logits)
        if self.kind == "binary":
            return keras.losses.BinaryCrossentropy(from_logits=from_logits)
        return keras.losses.MeanSquaredError()

    def metric(self, *, from_logits: bool) -> "keras.metrics.Metric":
        import keras

        if self.kind == "class ids":
            return keras.metrics.SparseCategoricalAccuracy(name="accuracy")
        if self.kind == "one-hot":
            return keras.metrics.CategoricalAccuracy(name="accuracy")
        if self.kind == "binary":
            return keras.metrics.BinaryAccuracy(name="accuracy", threshold=0.0 if from_logits else 0.5)
        return keras.metrics.MeanAbsoluteError(name="mae")


def infer_task(spec: Spec, labels: np.ndarray, *, is_whole_epoch: bool) -> Task:
    """Return the task behind `labels`, of shape (rows, size of the labels' last axis)."""
    if labels.dtype.kind not in "biuf":
        raise DsourceError("The labels are text. Map them to class numbers in the pipeline, as StringLookup does.")
    if not np.isfinite(labels).all():
        raise DsourceError("Some labels are NaN or infinite. `dsource check` finds where they come from.")
    width, is_float = labels.shape[1], labels.dtype.kind == "f"
    in_unit_range = labels.min() >= 0 and labels.max() <= 1
    is_whole = not is_float or bool((labels == np.round(labels)).all())
    classes = declared_classes(spec)
    if is_float and spec.value_range == (-np.inf, np.inf):  # A quantity, however its values happen to fall.
        return Task("regression", width)

    if spec.multi_hot:
        return Task("binary", width)
    # Half precision and label smoothing leave a row's sum a little off.
    if width > 1 and in_unit_range and np.allclose(labels.sum(axis=1), 1, atol=0.01):
        return Task("one-hot", width)
    if width > 1 and in_unit_range and is_whole and (is_float or classes in (None, 2, width)):
        return Task("binary", width)
    if classes and is_whole:
        return Task("class ids", _checked_classes(max(classes, 2), labels))
    if is_float and not (is_whole and width == 1 and _look_like_classes(labels)):
        return Task("regression", width)
    seen = _checked_classes(max(int(labels.max()) + 1, 2), labels)
    if is_whole_epoch or labels.dtype.kind == "b" or _have_settled(labels.ravel()):
        return Task("class ids", seen)
    return Task("class ids", min(max(2 * seen, _SPARE_CLASSES), MAX_CLASSES), has_spare_outputs=True)


def task_for_outputs(width: int, spec: Spec, labels: np.ndarray) -> Task:
    """Return the task of a model that already has `width` outputs."""
    if width == 1 and labels.dtype.kind in "biuf":
        if np.isin(labels, (0, 1)).all():
            return Task("binary", 1)
        return Task("regression", 1)
    task = infer_task(spec, labels, is_whole_epoch=True)
    if width < task.outputs or (width > task.outputs and task.kind != "class ids"):
        raise DsourceError(f"The model has {width} outputs, but the labels ({task.kind}) need {task.outputs}.")
    return dataclasses.replace(task, outputs=width)


def _checked_classes(classes: int, labels: np.ndarray) -> int:
    if labels.min() < 0:
        raise DsourceError(
            f"Class labels start at 0, but one is {labels.min():g}. Shift them, or cast them to float for regression."
        )
    if labels.max() >= classes:
        raise DsourceError(f"The source declares {classes} classes, but one label is {labels.max():g}.")
    if classes > MAX_CLASSES:
        raise DsourceError(
            f"The labels imply {classes:,} classes, past the limit of {MAX_CLASSES:,}. "
            "Number the classes from 0, or cast the labels to float for regression."
        )
    return classes


def _look_like_classes(labels: np.ndarray) -> bool:
    """Whole floats are class numbers, as from a CSV file, if they are small and leave few gaps."""
    return bool(labels.min() >= 0 and labels.max() < min(2 * len(np.unique(labels)), _SPARE_CLASSES))


def _have_settled(labels: np.ndarray) -> bool:
    """Return whether the labels are mixed, and their second half brought no class that the first lacked."""
    first, second = np.array_split(labels, 2)
    is_sorted = bool((labels[1:] >= labels[:-1]).all())
    return not is_sorted and bool(np.isin(second, first).all())
