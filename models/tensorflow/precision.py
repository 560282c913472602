"""Turning TensorFloat-32 off while per-example gradients are checked or computed.

On recent NVIDIA GPUs TensorFlow rounds the factors of every float32 product to 10 bits. The probe would take that for
a wrong gradient, and where an example's terms cancel, its norm could come out too small to bound it.
"""

import contextlib
from collections.abc import Iterator

import tensorflow as tf

from dsource.patches import SharedPatch


@contextlib.contextmanager
def _without_tensor_float_32() -> Iterator[None]:
    config = tf.config.experimental
    users_setting = config.tensor_float_32_execution_enabled()
    config.enable_tensor_float_32_execution(False)
    try:
        yield
    finally:
        config.enable_tensor_float_32_execution(users_setting)


# A context manager or decorator. Kernels read the setting as they run, so it must surround the call of a graph.
full_float32 = SharedPatch(_without_tensor_float_32).applied
