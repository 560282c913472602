"""Spreading a run over several devices: by a MirroredStrategy on TensorFlow, and by DataParallel on JAX."""

import contextlib
import copy
from collections.abc import Callable, Sequence
from typing import NamedTuple

import keras

from dsource import DsourceError, keras_compat
from dsource.explain import summary

Scope = Callable[[], contextlib.AbstractContextManager[object]]


class Devices(NamedTuple):
    making_variables: Scope = contextlib.nullcontext
    fitting: Scope = contextlib.nullcontext


def choose_devices(count: int, say: Callable[[str], None]) -> Devices:
    """Return the scopes that spread a step over `count` devices. Call it before the backend runs anything."""
    if count == 1:
        return Devices()
    if keras.backend.backend() == "jax":
        kind, devices = _on_jax(count)
    else:
        kind, devices = _on_tensorflow(count)
    if kind == "CPU":
        say(f"No GPU found: using {count} logical CPU devices. They share the same cores, so this is no faster.")
    return devices


def _on_tensorflow(count: int) -> tuple[str, Devices]:
    import tensorflow as tf

    kind, reduction = "GPU", None
    if not tf.config.get_visible_devices("GPU"):
        # The default, collective ops, clash with those of any earlier strategy in the process.
        kind, reduction = "CPU", tf.distribute.ReductionToOneDevice()
        with contextlib.suppress(RuntimeError):  # The devices are fixed already; there may be enough.
            cpu = tf.config.list_physical_devices("CPU")[0]
            tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * count)
    names = _first(count, kind, [device.name for device in tf.config.list_logical_devices(kind)])
    return kind, Devices(tf.distribute.MirroredStrategy(names, reduction).scope)


def _on_jax(count: int) -> tuple[str, Devices]:
    import jax

    with contextlib.suppress(RuntimeError):  # The devices are fixed already; there may be enough.
        jax.config.update("jax_num_cpu_devices", count)
    kind = jax.default_backend().upper()
    distribution = _ForAnyBatch(devices=_first(count, kind, keras.distribution.list_devices()))
    return kind, Devices(distribution.scope, distribution.scope)


class _ForAnyBatch(keras.distribution.DataParallel):
    """Gives each device the whole of a batch that cannot be split evenly, which Keras would refuse."""

    def get_data_layout(self, data_shape: Sequence[int]) -> keras.distribution.TensorLayout:
        if data_shape[0] % self.device_mesh.devices.size:
            return keras.distribution.TensorLayout([None] * len(data_shape), self.device_mesh)
        return super().get_data_layout(data_shape)


def _first(count: int, kind: str, names: list[str]) -> list[str]:
    if len(names) < count:
        raise DsourceError(f"--devices {count} needs {count} {kind} devices, but there are {len(names)}.")
    return names[:count]


def mirrored(model: keras.Model) -> keras.Model:
    """Return `model`, or a copy with variables on each device if it was made outside the current scope."""
    if _is_on_current_devices(model):
        return model
    try:
        return copy.deepcopy(model)
    except Exception as error:
        raise DsourceError(
            f"The model cannot be copied to the devices: {summary(error)}\n"
            "Give a function that makes it, as --model file.py:name."
        ) from error


def _is_on_current_devices(model: keras.Model) -> bool:
    if keras.backend.backend() == "jax":
        distribution = keras.distribution.distribution()
        if distribution is None:
            return True
        count = distribution.device_mesh.devices.size
        return all(len(variable.value.devices()) == count for variable in [*model.variables, *model.metrics_variables])
    import tensorflow as tf

    return not tf.distribute.has_strategy() or keras_compat.own_strategy(model) is tf.distribute.get_strategy()
