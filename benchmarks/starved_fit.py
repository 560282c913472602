"""A `fit` that waits for its batches, on Keras' active backend. gpu_check.py has `dsource tune` patch it."""

import time

import keras
import numpy as np


class Remote(keras.utils.PyDataset):
    def __len__(self):
        return 200

    def __getitem__(self, index):
        time.sleep(0.05)
        return np.full((32, 8), index / 200, "float32"), np.zeros((32, 1), "float32")


model = keras.Sequential([keras.Input((8,)), keras.layers.Dense(64, "relu"), keras.layers.Dense(1)])
model.compile("sgd", "mse")
model.fit(Remote(), epochs=5)
