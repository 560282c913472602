"""Train a 128-64-10 MLP with a loss written in NumPy, after checking its gradient.

    python examples/hinge_loss.py [FOLDER OF MNIST-FORMAT FILES]

Without a folder it uses dsource's demo digits. `dsource.models.HingeLoss` is the same loss, compiled by numba.
"""

import sys

import keras
import numpy as np

from dsource.models import PythonLoss, check_gradient
from dsource.sources import DemoSource, IdxSource


def shortfalls(scores: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """By how much each wrong class comes within 1 of the right one."""
    rows = np.arange(len(scores))
    gaps = np.maximum(0, 1 + scores - scores[rows, labels, None])
    gaps[rows, labels] = 0
    return gaps


def hinge_value(scores: np.ndarray, labels: np.ndarray) -> np.ndarray:
    return shortfalls(scores, labels).sum(axis=1)


def hinge_gradient(scores: np.ndarray, labels: np.ndarray) -> np.ndarray:
    gradient = (shortfalls(scores, labels) > 0).astype(scores.dtype)
    gradient[np.arange(len(scores)), labels] = -gradient.sum(axis=1)
    return gradient


hinge = PythonLoss(hinge_gradient, hinge_value)


def main() -> None:
    keras.utils.set_random_seed(0)
    error = check_gradient(hinge, np.random.normal(size=(4, 10)), np.array([3, 0, 9, 3]))
    print(f"The gradient is within {error:.1g} of finite differences.")

    source = IdxSource(sys.argv[1]) if len(sys.argv) > 1 else DemoSource()
    layers = keras.layers
    model = keras.Sequential([layers.Flatten(), layers.Dense(128, "relu"), layers.Dense(64, "relu"), layers.Dense(10)])
    # On a GPU Keras would choose XLA, which cannot call Python.
    model.compile(keras.optimizers.SGD(0.02, momentum=0.9), hinge, metrics=["accuracy"], jit_compile=False)
    train, validation = source.get_inputs("train", 128), source.get_inputs("eval", 128)
    model.fit(train, validation_data=validation, epochs=5, shuffle=False, verbose=2)


if __name__ == "__main__":
    main()
