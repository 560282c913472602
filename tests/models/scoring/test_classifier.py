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
def test_the_softmax_layer_follows_the_gradient_of_its_cost(classes):
    rng = np.random.default_rng(0)
    labels = rng.integers(classes, size=200)
    outputs = 0.3 * np.eye(classes)[labels] + rng.normal(0, 0.15, (200, classes))
    layer = classifier._Softmax(classes)
    fitted = layer.fit(outputs, labels)
    weights = fitted + rng.normal(0, 0.3, len(fitted))
    numeric = approx_fprime(weights, lambda each: layer.cost(each, outputs, labels)[0], 1e-7)
    np.testing.assert_allclose(layer.cost(weights, outputs, labels)[1], numeric, atol=1e-3)
    assert np.abs(layer.cost(fitted, outputs, labels)[1]).max() < 0.1


def test_a_mistake_that_people_often_make_is_learned():
    rng = np.random.default_rng(0)
    truth = np.arange(900) % 3
    labels = np.where((truth == 0) & (rng.random(900) < 0.25), 1, truth)
    found = classifier.predict_held_out(list(3 * np.eye(3)[truth] + rng.normal(0, 0.5, (900, 3))), labels, 3, seed=0)
    assert found.mislabelling[0, 1] > 5 * found.mislabelling[1, 0]
    assert np.mean(found.given(np.arange(900), labels).argmax(axis=1) == truth) > 0.98
