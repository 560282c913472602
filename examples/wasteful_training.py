"""An ordinary Keras script that loses time in three ways. `dsource profile` names each line."""

import keras
import numpy as np
import tensorflow as tf


def make_photos(count, seed):
    """Return JPEGs of 256×256 pixels and their labels. A photo's class is its strongest colour."""
    rng = np.random.default_rng(seed)
    labels = rng.integers(3, size=count)
    patches = rng.uniform(0, 200, (count, 8, 8, 3)) + 55 * np.eye(3)[labels, None, None]
    photos = [tf.cast(tf.image.resize(patch, (256, 256)), tf.uint8) for patch in patches]
    return [tf.io.encode_jpeg(photo).numpy() for photo in photos], labels


def decode(jpeg, label):
    image = tf.io.decode_jpeg(jpeg, channels=3)
    return tf.image.resize(image, (32, 32), antialias=True) / 255, label


train = tf.data.Dataset.from_tensor_slices(make_photos(512, seed=0)).shuffle(512).repeat(8)
train = train.map(decode)
train = train.batch(32)
validation = tf.data.Dataset.from_tensor_slices(make_photos(128, seed=1)).map(decode).batch(32).repeat()

model = keras.Sequential(
    [
        keras.Input((32, 32, 3)),
        keras.layers.Conv2D(16, 3, activation="relu"),
        keras.layers.GlobalAveragePooling2D(),
        keras.layers.Dense(3, "softmax"),
    ]
)
model.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"])
checkpoint = keras.callbacks.ModelCheckpoint("latest.keras", save_freq=1)
model.fit(train, epochs=100, shuffle=False, validation_data=validation, validation_steps=128, callbacks=[checkpoint])
