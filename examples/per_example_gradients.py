"""Finds mislabelled examples by the size of their gradients, and trains with each gradient clipped."""

import keras
import numpy as np

from dsource.models import PerExampleModel, per_example_gradients, per_example_norms

keras.utils.set_random_seed(0)
rng = np.random.default_rng(0)
x = rng.normal(size=(2000, 10)).astype("float32")
y = (x[:, 0] + x[:, 1] > 0).astype("int32")
flipped = rng.choice(len(y), 40, replace=False)
y[flipped] = 1 - y[flipped]

network = keras.Sequential([keras.Input((10,)), keras.layers.Dense(32, "relu"), keras.layers.Dense(2)])
loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)

model = PerExampleModel(network, clip_norm=1.0)
model.compile(keras.optimizers.SGD(0.5), loss, metrics=["accuracy"])
model.fit(x, y, batch_size=100, epochs=5, verbose=2)
for variable, method, reason in model.gradient_plan():
    print(f"{variable}: {method} ({reason})")

gradients = per_example_gradients(network, loss, x[:8], y[:8])
print("Shapes of 8 examples' gradients:", [tuple(gradient.shape) for gradient in gradients])

largest = np.argsort(per_example_norms(network, loss, x, y))[-len(flipped) :]
print(f"{np.isin(largest, flipped).sum()} of the {len(flipped)} largest gradients belong to flipped labels.")
