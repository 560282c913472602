"""A kernel classifier that predicts each example from the others, so that it cannot memorize a wrong label.

It is ridge regression on one-hot labels, for which leaving out one example has a closed form. A small softmax layer
then turns its outputs into the probabilities of the true classes, and learns along with them how people mislabel each.
"""

import dataclasses
import itertools
from collections.abc import Sequence

import numpy as np
import scipy.linalg
import scipy.optimize
from scipy.special import log_softmax, softmax

from dsource.models.scoring.features import describe_all, descriptions

_SAMPLE_SIZE = 1000  # examples on which the description and the kernel are chosen
_MOST_MIRRORED = 10_000  # It doubles the time, and helps most where examples are few.
_SAMPLE_VALUES = 20_000_000
_MAX_LANDMARKS, _MAX_KERNEL_VALUES = 2000, 100_000_000
_SHARPNESSES = (0.2, 0.8, 3.0)
_PENALTIES = (0.03, 0.1, 0.3, 1.0, 3.0, 10.0)
_TRIAL_PENALTY = 0.5
_ROWS_AT_ONCE = 4096
_FOLDS = 5
_MAX_SOFTMAX_VALUES = 300_000
_MAX_MIXED_CLASSES = 20
# The share of wrong labels that is expected before any are seen.
_LABEL_NOISE = 0.1
# What it costs to depart from the start: for the scale and the biases, the mixing of classes, the share of wrong
# labels, a class's tendency to give or take them, and one pair's.
_SCALE_COST, _MIXING_COST, _NOISE_COST, _CLASS_COST, _PAIR_COST = 1.0, 15.0, 10.0, 1.0, 2.0


@dataclasses.dataclass(frozen=True)
class Predictions:
    description: str  # the name of the one that predicted best
    outputs: np.ndarray  # of the ridge regression, (examples, classes)
    log_probabilities: np.ndarray  # of the true class, from the example alone
    mislabelling: np.ndarray  # (true class, label): the probability of each label

    def given(self, rows: np.ndarray, labels: np.ndarray, *, evenly: bool = False) -> np.ndarray:
        """Return the log probabilities of the true classes, for examples that people gave these labels.

        `evenly` takes all mistakes as equally likely, and so does not trust what was learned of single pairs.
        """
        chances = self.mislabelling
        if evenly and len(chances) > 1:
            right = np.median(np.diag(chances))
            chances = np.where(np.eye(len(chances)), right, (1 - right) / (len(chances) - 1))
        return log_softmax(self.log_probabilities[rows] + np.log(chances.T[labels]), axis=1)


def predict_held_out(
    examples: Sequence[np.ndarray], labels: np.ndarray, classes: int, seed: int, *, are_features: bool = False
) -> Predictions:
    """Predict every example from the labels of others. `labels` may cover only the first examples."""
    rng = np.random.default_rng(seed)
    targets = np.eye(classes, dtype=np.float32)[labels]
    size = min(_SAMPLE_SIZE, max(_SAMPLE_VALUES // examples[0].size, 50))
    chosen = np.sort(rng.permutation(len(labels))[:size])
    may_mirror = len(examples) <= _MOST_MIRRORED
    candidates = descriptions(
        np.stack([examples[index] for index in chosen]).astype(np.float32),
        rng,
        are_features=are_features,
        may_mirror=may_mirror,
    )
    description, sharpness = min(
        itertools.product(candidates, _SHARPNESSES),
        key=lambda choice: _trial_error(choice[0].sample_rows, targets[chosen], choice[1]),
    )
    rows = description.sample_rows
    if len(rows) < len(examples):
        rows = describe_all(description.describe, examples)
    outputs = _ridge_outputs(rows, targets, sharpness, rng)

    logits, mislabelling = np.empty(outputs.shape), np.zeros((classes, classes))
    folds = rng.permutation(len(outputs)) % _FOLDS
    layer = _Softmax(classes)
    for fold in range(_FOLDS):
        others = rng.permutation(np.flatnonzero(folds[: len(labels)] != fold))[: _MAX_SOFTMAX_VALUES // classes]
        weights = layer.fit(outputs[others], labels[others])
        logits[folds == fold] = layer.logits(outputs[folds == fold], weights)
        mislabelling += layer.mislabelling(weights) / _FOLDS
    return Predictions(description.name, outputs, log_softmax(logits, axis=1), mislabelling)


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
    inverse_root = scipy.linalg.lapack.dtrtri(root)[0].astype(np.float32)  # `inv` would not see that it is triangular.
    basis = np.empty((len(rows), len(landmarks)), np.float32)
    parts = [slice(start, start + _ROWS_AT_ONCE) for start in range(0, len(rows), _ROWS_AT_ONCE)]
    for part in parts:
        basis[part] = _kernel(rows[part], landmarks, sharpness) @ inverse_root
    variances, axes = np.linalg.eigh(basis[:known].T @ basis[:known])
    for part in parts:
        basis[part] = basis[part] @ axes
    return basis, np.maximum(variances, 0)


class _Softmax:
    """The probabilities of the true classes, and of each label for a true class. All weights start at zero.

    Only with few classes does it learn anything of single pairs: which look alike, and which people confuse.
    """

    def __init__(self, classes: int) -> None:
        self._classes = classes
        self._has_pairs = classes <= _MAX_MIXED_CLASSES
        pairs = classes**2 * self._has_pairs
        sizes = (1, classes, pairs, 1, classes, classes, pairs)
        self._ends = np.cumsum(sizes)[:-1]
        costs = (_SCALE_COST, _SCALE_COST, _MIXING_COST, _NOISE_COST, _CLASS_COST, _CLASS_COST, _PAIR_COST)
        self._costs = np.repeat(costs, sizes)

    def logits(self, outputs: np.ndarray, weights: np.ndarray) -> np.ndarray:
        scale, biases, mixing = np.split(weights, self._ends)[:3]
        logits = 5 * (1 + scale) * outputs + biases
        if self._has_pairs:
            logits += 5 * outputs @ mixing.reshape(self._classes, -1)
        return logits

    def mislabelling(self, weights: np.ndarray) -> np.ndarray:
        noise, giving, taking, pairs = np.split(weights, self._ends)[3:]
        odds = np.log(_LABEL_NOISE / max(self._classes - 1, 1)) + noise + giving[:, None] + taking
        if self._has_pairs:
            odds += pairs.reshape(odds.shape)
        np.fill_diagonal(odds, 0)
        return softmax(odds, axis=1)

    def cost(self, weights: np.ndarray, outputs: np.ndarray, labels: np.ndarray) -> tuple[float, np.ndarray]:
        """Return how unlikely the weights and the labels are, and its gradient."""
        chances, mislabelling = softmax(self.logits(outputs, weights), axis=1), self.mislabelling(weights)
        joint = chances * mislabelling.T[labels]
        likelihood = joint.sum(axis=1, keepdims=True)
        posterior = joint / likelihood
        slopes = chances - posterior
        counts = posterior.T @ np.eye(self._classes)[labels]
        confusions = counts.sum(axis=1, keepdims=True) * mislabelling - counts
        np.fill_diagonal(confusions, 0)
        mixing, pairs = ((5 * outputs.T @ slopes).ravel(), confusions.ravel()) if self._has_pairs else ([], [])
        by_class = [confusions.sum()], confusions.sum(axis=1), confusions.sum(axis=0)
        gradient = np.concatenate([[5 * np.sum(slopes * outputs)], slopes.sum(axis=0), mixing, *by_class, pairs])
        return self._costs @ weights**2 - np.log(likelihood).sum(), 2 * self._costs * weights + gradient

    def fit(self, outputs: np.ndarray, labels: np.ndarray) -> np.ndarray:
        start, data = np.zeros(len(self._costs)), (outputs.astype(float), labels)
        return scipy.optimize.minimize(self.cost, start, data, jac=True, method="L-BFGS-B", options={"maxiter": 60}).x
