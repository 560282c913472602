"""How far private steps of a small language model raise the peak memory, against `memory_limit`.

    python benchmarks/language_model_memory.py

The logits of one batch take 1 GiB. The first figure is what planning and steps on one example add.
"""

import resource

import keras
import numpy as np
from keras import layers

from dsource.models import PrivateModel

VOCABULARY, LENGTH, BATCH_SIZE, LIMIT_MIB = 16_384, 64, 256, 128


def peak_mib():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


tokens = np.random.default_rng(0).integers(VOCABULARY, size=(4 * BATCH_SIZE, LENGTH + 1), dtype=np.int32)
body = [layers.Embedding(VOCABULARY, 32), layers.Dense(32, "relu"), layers.Dense(VOCABULARY)]
network = keras.Sequential([keras.Input((LENGTH,), dtype="int32"), *body])
model = PrivateModel(network, clip_norm=1.0, noise_multiplier=1.0, accountant="rdp", memory_limit=LIMIT_MIB * 2**20)
model.compile("sgd", keras.losses.SparseCategoricalCrossentropy(from_logits=True), metrics=["accuracy"])
peaks = [peak_mib()]
for batch_size in (1, BATCH_SIZE):
    model.fit(tokens[:, :-1], tokens[:, 1:], batch_size=batch_size, steps_per_epoch=2, verbose=0)
    peaks.append(peak_mib())
planning, batches = np.diff(peaks)
print(f"{keras.backend.backend()}: {planning:.0f} MiB, and {batches:.0f} more under a limit of {LIMIT_MIB} MiB")
