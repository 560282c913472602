"""Private training on Zalando's Fashion-MNIST, with the network and settings of Tramèr and Boneh.

"Differentially Private Learning Needs Better Features (or Much More Data)", ICLR 2021, reports 86.0% for this CNN.

    python examples/private_fashion_mnist.py --seeds 0 1 2
"""

import argparse
import statistics

import keras
from keras import layers

from dsource.models import PrivateModel
from dsource.sources import IdxSource


def make_network() -> keras.Model:
    return keras.Sequential(
        [
            keras.Input((28, 28, 1)),
            layers.ZeroPadding2D(2),
            layers.Conv2D(16, 8, strides=2, activation="tanh"),
            layers.MaxPooling2D(2, strides=1),
            layers.Conv2D(32, 4, strides=2, activation="tanh"),
            layers.MaxPooling2D(2, strides=1),
            layers.Flatten(),
            layers.Dense(32, activation="tanh"),
            layers.Dense(10),
        ]
    )


def train(source: IdxSource, seed: int, epochs: int) -> float:
    # This seeds the first weights only. Batches and noise are different in every run.
    keras.utils.set_random_seed(seed)
    model = PrivateModel(make_network(), clip_norm=0.1, noise_multiplier=2.15, delta=1e-5)
    model.compile(
        keras.optimizers.SGD(4.0, momentum=0.9),
        keras.losses.SparseCategoricalCrossentropy(from_logits=True),
        metrics=["accuracy"],
    )
    history = model.fit(source, batch_size=2048, epochs=epochs, validation_data=source, verbose=2).history
    accuracy = history["val_accuracy"][-1]
    print(f"Seed {seed}: {accuracy:.2%} on the test set, epsilon {model.epsilon():.2f} at delta {model.delta:g}")
    return accuracy


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", default="/usr/share/datasets/fashion-mnist", help="The folder of the IDX files.")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--epochs", type=int, default=40)
    arguments = parser.parse_args()
    source = IdxSource(arguments.data)
    accuracies = [train(source, seed, arguments.epochs) for seed in arguments.seeds]
    print(f"Mean: {statistics.mean(accuracies):.2%}")


if __name__ == "__main__":
    main()
