"""Turning TensorFloat-32 off while per-example gradients are checked or computed.

On recent NVIDIA GPUs TensorFlow rounds the factors of every float32 product to 10 bits. The probe would take that for
a wrong gradient, and where an example's terms cancel, its norm could come out too small to bound it.
"""

import contextlib
import threading
from collections.abc import Iterator

import tensorflow as tf


class _Float32Switch:
    """The setting belongs to the whole process, so it returns only when the last open block of any thread ends."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._open_blocks = 0
        self._users_setting = True

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        config = tf.config.experimental
        with self._lock:
            if not self._open_blocks:
                self._users_setting = config.tensor_float_32_execution_enabled()
                config.enable_tensor_float_32_execution(False)
            self._open_blocks += 1
        try:
            yield
        finally:
            with self._lock:
                self._open_blocks -= 1
                if not self._open_blocks:
                    config.enable_tensor_float_32_execution(self._users_setting)


# A context manager or decorator. Kernels read the setting as they run, so it must surround the call of a graph.
full_float32 = _Float32Switch().held
