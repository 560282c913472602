import numpy as np
import pytest
from scipy.optimize import approx_fprime

from dsource.models.scoring import classifier


@pytest.mark.parametrize("landmarks", [2000, 15])
def test_the_closed_form_equals_a_fit_without_the_example(monkeypatch, landmarks):
    monkeypatch.setattr(classifier, "_MAX_LANDMARKS", landmarks)
    monkeypatch.setattr(classifier, "_PENALTIES", (0.3,))
    monkeypatch.setattr(classifier, "_ROWS_AT_ONCE", 16)
    rng = np.random.default_rng(0)
    rows, targets = rng.normal(size=(45, 3)).astype("float32"), np.eye(3, dtype="float32")[rng.integers(3, size=40)]
    outputs = classifier._ridge_outputs(rows, targets, 0.5, np.random.default_rng(1))
    basis = classifier._kernel_basis(rows, 40, 0.5, np.random.default_rng(1))[0].astype(float)
    for index in range(45):
        others = np.flatnonzero(np.arange(40) != index)
        gram = basis[others].T @ basis[others] + 0.3 * np.eye(basis.shape[1])
        expected = basis[index] @ np.linalg.solve(gram, basis[others].T @ targets[others])
        np.testing.assert_allclose(outputs[index], expected, atol=1e-3)


@pytest.mark.parametrize("classes", [3, 25])
def test_the_softmax_layer_makes_the_labels_most_likely(classes):
    rng = np.random.default_rng(0)
    targets = np.eye(classes)[rng.integers(classes, size=200)]
    outputs = 0.3 * targets + rng.normal(0, 0.15, targets.shape)
    weights = classifier._fit_softmax(outputs, targets)

    def cost(weights):
        chances = np.exp(classifier._logits(outputs, weights))
        right = (chances * targets).sum(axis=1) / chances.sum(axis=1)
        return (weights[0] - 1) ** 2 + (weights[1:] ** 2).sum() - np.log(0.95 * right + 0.05 / classes).sum()

    assert np.abs(approx_fprime(weights, cost)).max() < 0.05
