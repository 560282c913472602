"""A DataSource of noisy waves, with declared classes and a picture of its own.

Run it for a tour, or use it as a target: dsource show examples/custom_source.py:Waves -o waves.png
"""

import numpy as np
import tensorflow as tf

from dsource import DataSource, Mode, Spec

SAMPLES = 64
SHAPES = {"sine": np.sin, "square": lambda t: np.sign(np.sin(t)), "saw": lambda t: t / np.pi % 2 - 1}


class Waves(DataSource):
    example_spec = (Spec((SAMPLES,), "float32"), Spec((), "int64", class_names=list(SHAPES)))

    def __init__(self, count=3000, noise=0.1):
        self.count, self.noise = count, noise

    def get_inputs(self, mode, batch_size=None):
        training = mode == Mode.TRAIN
        rng = np.random.default_rng(0 if training else 1)
        labels = np.arange(self.count if training else self.count // 5) % len(SHAPES)
        angles = rng.uniform(0, 2 * np.pi, (len(labels), 1)) + np.linspace(0, 4 * np.pi, SAMPLES)
        waves = np.choose(labels[:, None], [shape(angles) for shape in SHAPES.values()])
        waves = (waves + rng.normal(0, self.noise, waves.shape)).astype("float32")

        dataset = tf.data.Dataset.from_tensor_slices(waves if mode == Mode.INFER else (waves, labels))
        if training:
            dataset = dataset.shuffle(len(labels))
        return dataset.batch(batch_size) if batch_size else dataset

    def feature_vis(self, features):
        def draw(axes):
            axes.plot(features)
            axes.set(ylim=(-1.6, 1.6), xticks=[], yticks=[-1, 0, 1])

        return [draw, f"peak {np.abs(features).max():.2f}"]


if __name__ == "__main__":
    source = Waves()
    print("Specs:", source.get_input_spec("train", batch_size=8))
    print("Examples:", source.get_epoch_length("train"))
    print("Dummy labels:", source.get_dummy_inputs("train", batch_size=8)[1])
    print("Picture:", source.vis_inputs("train", count=8, path="waves.png"))
