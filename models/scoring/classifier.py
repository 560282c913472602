"""A kernel classifier that predicts each example from the others, so that it cannot memorize a wrong label.

It is ridge regression on one-hot labels, for which leaving out one example has a closed form. A small softmax layer
then turns its outputs into probabilities.
"""

import dataclasses
import itertools
from collections.abc import Sequence

import numpy as np
import scipy.optimize
from scipy.special import log_softmax, softmax

from dsource.models.scoring.features import describe_all, descriptions

_SAMPLE_SIZE = 1000  # examples on which the description and the kernel are chosen
_SAMPLE_VALUES = 20_000_000
_MAX_LANDMARKS, _MAX_KERNEL_VALUES = 2000, 100_000_000
_SHARPNESSES = (0.2, 0.8, 3.0)
_PENALTIES = (0.03, 0.1, 0.3, 1.0, 3.0, 10.0)
_TRIAL_PENALTY = 0.5
_ROWS_AT_ONCE = 4096
_FOLDS = 5
_MAX_SOFTMAX_VALUES = 300_000
_MAX_MIXED_CLASSES = 20
# The softmax layer expects this share of random labels, so that wrong ones do not make it timid.
_LABEL_NOISE = 0.05


@dataclasses.dataclass(frozen=True)
class Predictions:
    description: str  # the name of the one that predicted best
    outputs: np.ndarray  # of the ridge regression, (examples, classes)
    log_probabilities: np.ndarray


def predict_held_out(examples: Sequence[np.ndarray], labels: np.ndarray, classes: int, seed: int) -> Predictions:
    """Predict every example from the labels of others. `labels` may cover only the first examples."""
    rng = np.random.default_rng(seed)
    targets = np.eye(classes, dtype=np.float32)[labels]
    size = min(_SAMPLE_SIZE, max(_SAMPLE_VALUES // examples[0].size, 50))
    chosen = np.sort(rng.permutation(len(labels))[:size])
    candidates = descriptions(np.stack([examples[index] for index in chosen]).astype(np.float32), rng)
    description, sharpness = min(
        itertools.product(candidates, _SHARPNESSES),
        key=lambda choice: _trial_error(choice[0].sample_rows, targets[chosen], choice[1]),
    )
    rows = description.sample_rows
    if len(rows) < len(examples):
        rows = describe_all(description.describe, examples)
    outputs = _ridge_outputs(rows, targets, sharpness, rng)

    logits = np.empty(outputs.shape)
    folds = rng.permutation(len(outputs)) % _FOLDS
    for fold in range(_FOLDS):
        others = rng.permutation(np.flatnonzero(folds[: len(labels)] != fold))[: _MAX_SOFTMAX_VALUES // classes]
        logits[folds == fold] = _logits(outputs[folds == fold], _fit_softmax(outputs[others], targets[others]))
    return Predictions(description.name, outputs, log_softmax(logits, axis=1))


def _kernel(rows: np.ndarray, others: np.ndarray, sharpness: float) -> np.ndarray:
    """Return a Gaussian kernel, plus a constant that stands for a bias."""
    distances = np.square(rows).sum(axis=1)[:, None] + np.square(others).sum(axis=1) - 2 * rows @ others.T
    return np.exp(-np.clip(sharpness * distances, 0, 20)) + 0.1  # The cap avoids subnormal numbers, which are slow.


def _trial_error(rows: np.ndarray, targets: np.ndarray, sharpness: float) -> float:
    """Return the squared error of predicting each of a few rows from the others."""
    inverse = np.linalg.inv(_kernel(rows, rows, sharpness) + _TRIAL_PENALTY * np.eye(len(rows)))
    return float(np.square(inverse @ targets / np.diag(inverse)[:, None]).sum())


def _ridge_outputs(rows: np.ndarray, targets: np.ndarray, sharpness: float, rng: np.random.Generator) -> np.ndarray:
    """Return each row's outputs from a fit that leaves its target out, at the penalty that predicts best."""
    known = len(targets)
    basis, variances = _kernel_basis(rows, known, sharpness, rng)
    correlations = basis[:known].T @ targets

    def outputs_at(penalty: float) -> np.ndarray:
        gains = 1 / (variances + penalty)
        outputs = basis @ (correlations * gains[:, None])
        own_weight = np.einsum("ij,ij,j->i", basis[:known], basis[:known], gains)[:, None]
        outputs[:known] = (outputs[:known] - own_weight * targets) / (1 - own_weight)
        return outputs

    return min(map(outputs_at, _PENALTIES), key=lambda outputs: np.square(outputs[:known] - targets).sum())


def _kernel_basis(
    rows: np.ndarray, known: int, sharpness: float, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Return columns that span a Gaussian kernel, and their squared lengths in the `known` rows, where orthogonal.

    Rows are compared only with a bounded number of landmarks (Nyström's method), so the cost grows linearly.
    """
    landmarks = rows[rng.permutation(known)[: min(_MAX_LANDMARKS, _MAX_KERNEL_VALUES // len(rows))]]
    exact = landmarks.astype(np.float64)
    root = np.linalg.cholesky(_kernel(exact, exact, sharpness) + 0.01 * np.eye(len(landmarks))).T
    inverse_root = np.linalg.inv(root).astype(np.float32)
    basis = np.empty((len(rows), len(landmarks)), np.float32)
    parts = [slice(start, start + _ROWS_AT_ONCE) for start in range(0, len(rows), _ROWS_AT_ONCE)]
    for part in parts:
        basis[part] = _kernel(rows[part], landmarks, sharpness) @ inverse_root
    variances, axes = np.linalg.eigh(basis[:known].T @ basis[:known])
    for part in parts:
        basis[part] = basis[part] @ axes
    return basis, np.maximum(variances, 0)


def _logits(outputs: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """`weights` are a scale, a bias for each class and, for few classes, a matrix that learns which look alike."""
    classes = outputs.shape[1]
    logits = 5 * weights[0] * outputs + weights[1 : classes + 1]
    if classes <= _MAX_MIXED_CLASSES:
        logits += 5 * outputs @ weights[classes + 1 :].reshape(classes, classes)
    return logits


def _fit_softmax(outputs: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Return the weights for `_logits` that make the labels most likely."""
    classes = outputs.shape[1]
    start = np.zeros(1 + classes + classes**2 * (classes <= _MAX_MIXED_CLASSES))
    start[0] = 1

    def cost(weights: np.ndarray) -> tuple[float, np.ndarray]:
        chances = softmax(_logits(outputs, weights), axis=1)
        if_right = (1 - _LABEL_NOISE) * (chances * targets).sum(axis=1, keepdims=True)
        likelihood = if_right + _LABEL_NOISE / classes
        slopes = (chances - targets) * if_right / likelihood
        gradient = [[5 * (slopes * outputs).sum()], slopes.sum(axis=0)]
        if classes <= _MAX_MIXED_CLASSES:
            gradient.append(5 * (outputs.T @ slopes).ravel())
        moved = weights - start
        return moved @ moved - np.log(likelihood).sum(), 2 * moved + np.concatenate(gradient)

    return scipy.optimize.minimize(cost, start, jac=True, method="L-BFGS-B", options={"maxiter": 60}).x
