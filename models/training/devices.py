"""Spreading a run over several devices of one machine."""

import contextlib
import copy
from collections.abc import Callable

import keras
import tensorflow as tf

from dsource.errors import DsourceError
from dsource.explain import summary


def make_strategy(count: int, say: Callable[[str], None]) -> tf.distribute.Strategy:
    """Call this before TensorFlow runs anything, which fixes its set of devices."""
    if count == 1:
        return tf.distribute.get_strategy()
    kind = "GPU" if tf.config.get_visible_devices("GPU") else "CPU"
    if kind == "CPU":
        with contextlib.suppress(RuntimeError):  # The devices are fixed already; there may be enough.
            cpu = tf.config.list_physical_devices("CPU")[0]
            tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * count)
    devices = tf.config.list_logical_devices(kind)
    if len(devices) < count:
        raise DsourceError(f"--devices {count} needs {count} {kind} devices, but there are {len(devices)}.")
    names = [device.name for device in devices[:count]]
    if kind == "GPU":
        return tf.distribute.MirroredStrategy(names)
    say(f"No GPU found: using {count} logical CPU devices. They share the same cores, so this is no faster.")
    # The default, collective ops, clash with those of any earlier strategy in the process.
    return tf.distribute.MirroredStrategy(names, tf.distribute.ReductionToOneDevice())


def mirrored(model: keras.Model) -> keras.Model:
    """`model`, or a copy with variables on each device if it was made outside the current strategy."""
    strategy = tf.distribute.get_strategy()
    if not tf.distribute.has_strategy() or model._distribute_strategy is strategy:
        return model
    try:
        return copy.deepcopy(model)
    except Exception as error:
        raise DsourceError(
            f"The model cannot be copied to the devices: {summary(error)}\n"
            "Give a function that makes it, as --model file.py:name."
        ) from error
