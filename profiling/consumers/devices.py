"""Choosing the device, and reading a GPU's own counters."""

import contextlib
import importlib.util
import os
import re
from collections.abc import Callable, Iterator
from types import ModuleType

import wrapt

from dsource.errors import DsourceError


def choose_device(asked: str | None) -> str:
    """Return a name such as `gpu:0`: by default the first GPU of Keras' backend, or else the CPU."""
    import keras

    match = re.fullmatch(r"/?(?:device:)?(cpu|gpu|cuda)(?::(\d+))?", (asked or "gpu").lower())
    if not match:
        raise DsourceError(f"Unknown device {asked!r}. Give cpu, gpu or gpu:N.")
    backend, kind, index = keras.backend.backend(), match[1].replace("cuda", "gpu"), int(match[2] or 0)
    count = _count(backend, kind)
    if index < count:
        return f"{kind}:{index}"
    if asked is None:
        return "cpu:0"
    raise DsourceError(
        f"There is no {kind}:{index}: Keras' {backend} backend sees {count or 'no'} "
        f"{kind.upper()}{'s' * (count != 1)}. "
        f"Check the driver, CUDA_VISIBLE_DEVICES and that {backend} is a GPU build, or use --device cpu."
    )


def on_device(device: str) -> contextlib.AbstractContextManager[None]:
    """Return Keras' scope for a device that `choose_device` gave."""
    import keras

    # PyTorch copies a tensor from "cpu" to "cpu:0", and the copy of a weight gets no gradient.
    if keras.backend.backend() == "torch" and device == "cpu:0":
        device = "cpu"
    return keras.device(device)


def keep_tensorflow_off_gpus() -> None:
    """Hide the GPUs from TensorFlow under another backend, where it only reads data but would take their memory."""

    def hide_gpus(tensorflow: ModuleType) -> None:
        # Once TensorFlow has run something, its devices can no longer change.
        with contextlib.suppress(RuntimeError):
            tensorflow.config.set_visible_devices([], "GPU")

    def check_backend(keras: ModuleType) -> None:
        if keras.backend.backend() != "tensorflow":
            wrapt.register_post_import_hook(hide_gpus, "tensorflow")

    if os.environ.get("KERAS_BACKEND", "tensorflow") != "tensorflow":
        wrapt.register_post_import_hook(hide_gpus, "tensorflow")
    else:
        wrapt.register_post_import_hook(check_backend, "keras")


@contextlib.contextmanager
def gpu_counters(device: str) -> Iterator[tuple[str, Callable[[], float]] | None]:
    """Yield a GPU's name and a function that reads its utilization (0 to 1). None without a GPU or nvidia-ml-py."""
    found = None
    with contextlib.ExitStack() as stack:
        if device.startswith("gpu") and importlib.util.find_spec("pynvml"):
            import pynvml

            with contextlib.suppress(pynvml.NVMLError):
                pynvml.nvmlInit()
                stack.callback(pynvml.nvmlShutdown)
                name = device.partition(":")[2]
                if os.environ.get("CUDA_VISIBLE_DEVICES"):
                    name = os.environ["CUDA_VISIBLE_DEVICES"].split(",")[int(name)].strip()
                if name.isdigit():
                    gpu = pynvml.nvmlDeviceGetHandleByIndex(int(name))
                else:
                    gpu = pynvml.nvmlDeviceGetHandleByUUID(name)
                pynvml.nvmlDeviceGetUtilizationRates(gpu)  # A MIG slice has none.
                found = pynvml.nvmlDeviceGetName(gpu), lambda: pynvml.nvmlDeviceGetUtilizationRates(gpu).gpu / 100
        yield found


def _count(backend: str, kind: str) -> int:
    if backend == "tensorflow":
        import tensorflow as tf

        return len(tf.config.list_logical_devices(kind.upper()))
    if backend == "jax":
        import jax

        if kind == "cpu":
            return len(jax.devices("cpu"))
        return sum(each.platform == kind for each in jax.devices())
    if backend == "torch" and kind == "gpu":
        import torch

        return torch.cuda.device_count()
    return int(kind == "cpu")
