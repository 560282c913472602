"""An ordinary Keras script with a slow input pipeline. docs/walkthrough.md makes it fast."""

import keras
import numpy as np
import tensorflow as tf


def make_photos(count, seed):
    """Return JPEGs of 384×384 pixels and their labels. A photo's class is its strongest colour."""
    rng = np.random.default_rng(seed)
    labels = rng.integers(3, size=count)
    patches = rng.uniform(0, 200, (count, 8, 8, 3)) + 55 * np.eye(3)[labels, None, None]
    photos = [tf.cast(tf.image.resize(patch, (384, 384)), tf.uint8) for patch in patches]
    return [tf.io.encode_jpeg(photo).numpy() for photo in photos], labels


def decode(jpeg, label):
    image = tf.io.decode_jpeg(jpeg, channels=3)
    return tf.image.resize(image, (32, 32)) / 255, label


train = tf.data.Dataset.from_tensor_slices(make_photos(1024, seed=0))
train = train.map(decode)
train = train.shuffle(1024).batch(32)
validation = tf.data.Dataset.from_tensor_slices(make_photos(128, seed=1)).map(decode).batch(32)

model = keras.Sequential(
    [
        keras.Input((32, 32, 3)),
        keras.layers.Conv2D(16, 3, activation="relu"),
        keras.layers.GlobalAveragePooling2D(),
        keras.layers.Dense(3, "softmax"),
    ]
)
model.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"])
model.fit(train, validation_data=validation, epochs=10, shuffle=False)
