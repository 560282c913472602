"""A private step and the first private step, against plain Keras', on recurrent, convolutional and text networks.

    python benchmarks/private_networks.py [--network NAME]...

Both go through `fit`. The first step includes planning and tracing. Later steps are medians over turns.
"""

import statistics
import sys
import time

import click
import keras
import numpy as np
import tensorflow as tf
from keras import layers

from dsource.models import PrivateModel

EXAMPLES, CLASSES, WORDS = 1024, 4, 400
TURNS, STEPS_PER_TURN = 3, 6
MOST_STEP_RATIO, MOST_FIRST_RATIO, FIRST_ALLOWANCE_SECONDS = 2.5, 3, 3
RNG = np.random.default_rng(0)


def classifier(x, *body):
    return keras.Sequential([keras.Input(x.shape[1:], dtype=x.dtype.name), *body, layers.Dense(CLASSES)]), x


def on_tokens(*body, length=24):
    tokens = RNG.integers(1, WORDS, (EXAMPLES, length), np.int32)
    tokens[np.arange(length) >= RNG.integers(4, length + 1, (EXAMPLES, 1))] = 0
    return classifier(tokens, layers.Embedding(WORDS, 64, mask_zero=True), *body)


def on_floats(shape, *body):
    return classifier(RNG.random((EXAMPLES, *shape), np.float32), *body)


def on_sentences():
    words = [f"word{number}" for number in range(WORDS)]
    texts = tf.constant([[" ".join(RNG.choice(words, RNG.integers(4, 25)))] for _ in range(EXAMPLES)])
    split = layers.TextVectorization(vocabulary=words, output_sequence_length=24)
    pooled = [layers.Embedding(WORDS + 2, 64), layers.GlobalAveragePooling1D()]
    return classifier(texts, split, *pooled, layers.Dense(128, "relu"))


def fine_tuned(application):
    """Return the network with random weights, and with frozen statistics that fit the data."""
    images = RNG.random((EXAMPLES, 32, 32, 3), np.float32) * 255
    base = application(input_shape=images.shape[1:], include_top=False, weights=None, pooling="avg")
    normalizations = [layer for layer in base.layers if isinstance(layer, layers.BatchNormalization)]
    for layer in normalizations:
        layer.momentum = 0
    base(images[:32], training=True)
    for layer in normalizations:
        layer.trainable = False
    return classifier(images, base)


def stacked():
    return on_tokens(layers.Bidirectional(layers.GRU(32, return_sequences=True)), layers.LSTM(64))


def separable():
    convolutions = [layers.SeparableConv2D(filters, 3, activation="relu") for filters in (32, 64)]
    return on_floats((32, 32, 3), layers.Conv2D(16, 3, 2), *convolutions, layers.GlobalAveragePooling2D())


def volumes():
    convolutions = [layers.Conv3D(16, 3, activation="relu"), layers.Conv3D(32, 3, 2)]
    return on_floats((8, 24, 24, 3), *convolutions, layers.GlobalAveragePooling3D())


# Each with its batch size.
NETWORKS = {
    "lstm": (lambda: on_tokens(layers.LSTM(128)), 128),
    "gru": (lambda: on_tokens(layers.GRU(128)), 128),
    "lstm-dropout": (lambda: on_tokens(layers.LSTM(128, dropout=0.2, recurrent_dropout=0.2)), 128),
    "stacked": (stacked, 128),
    "conv-lstm": (lambda: on_floats((6, 12, 12, 2), layers.ConvLSTM2D(8, 3), layers.Flatten()), 16),
    "text": (on_sentences, 256),
    "separable": (separable, 64),
    "conv3d": (volumes, 16),
    "mobilenet-v2": (lambda: fine_tuned(keras.applications.MobileNetV2), 16),
    "resnet50": (lambda: fine_tuned(keras.applications.ResNet50), 16),
}


def step_seconds(model, **data):
    """Return the time of each step of one short `fit`. The first includes whatever `fit` does before it."""
    ends = [time.perf_counter()]
    clock = keras.callbacks.LambdaCallback(on_train_batch_end=lambda step, logs: ends.append(time.perf_counter()))
    model.fit(**data, steps_per_epoch=STEPS_PER_TURN, shuffle=False, verbose=0, callbacks=[clock])
    return np.diff(ends).tolist()


def meets_targets(name):
    build, batch_size = NETWORKS[name]
    network, x = build()
    y = RNG.integers(CLASSES, size=EXAMPLES)
    private = PrivateModel(network, clip_norm=1.0, noise_multiplier=1.0, accountant="rdp")
    for model in (network, private):
        model.compile(keras.optimizers.SGD(1e-6), keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    batches = tf.data.Dataset.from_tensor_slices((x, y)).repeat().batch(batch_size)
    plain_turns = [step_seconds(network, x=batches) for _ in range(TURNS)]
    private_turns = [step_seconds(private, x=x, y=y, batch_size=batch_size) for _ in range(TURNS)]
    plain_first, private_first = plain_turns[0][0], private_turns[0][0]
    plain_step, private_step = (
        statistics.median(seconds for turn in turns for seconds in turn[1:]) for turns in (plain_turns, private_turns)
    )
    allowed = MOST_FIRST_RATIO * plain_first + FIRST_ALLOWANCE_SECONDS
    print(
        f"{name:13} step {private_step / plain_step:.2f}× the plain {plain_step * 1000:.3g} ms, "
        f"target {MOST_STEP_RATIO}×; first step {private_first:.1f} s, plain {plain_first:.1f} s, "
        f"target {allowed:.1f} s",
        flush=True,
    )
    return private_step <= MOST_STEP_RATIO * plain_step and private_first <= allowed


@click.command(help=__doc__)
@click.option("--network", "names", multiple=True, type=click.Choice(list(NETWORKS)), default=list(NETWORKS))
def main(names):
    met = [meets_targets(name) for name in names]
    sys.exit(0 if all(met) else 1)


if __name__ == "__main__":
    main()
