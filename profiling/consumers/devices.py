"""Choosing the device, and reading a GPU's own counters."""

import contextlib
import ctypes
import importlib.util
import re
import sys
from collections.abc import Callable, Iterator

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


@contextlib.contextmanager
def gpu_counters(device: str) -> Iterator[tuple[str, Callable[[], float]] | None]:
    """Yield a GPU's name and a function that reads its utilization (0 to 1). None without a GPU or nvidia-ml-py."""
    found = None
    with contextlib.ExitStack() as stack:
        if device.startswith("gpu") and importlib.util.find_spec("pynvml"):
            import pynvml

            with contextlib.suppress(pynvml.NVMLError, OSError):
                pynvml.nvmlInit()
                stack.callback(pynvml.nvmlShutdown)
                # NVML numbers all of the machine's GPUs, and CUDA only the visible ones, by default fastest first.
                gpu = pynvml.nvmlDeviceGetHandleByPciBusId(_bus_id(_cuda_number(int(device.partition(":")[2]))))
                pynvml.nvmlDeviceGetUtilizationRates(gpu)  # A MIG slice has none.
                found = pynvml.nvmlDeviceGetName(gpu), lambda: pynvml.nvmlDeviceGetUtilizationRates(gpu).gpu / 100
        yield found


def _cuda_number(index: int) -> int:
    """Return CUDA's number for the backend's GPU `index`. TensorFlow and JAX can each hide some of CUDA's."""
    import keras

    if keras.backend.backend() == "jax":
        import jax

        return jax.devices("gpu")[index].local_hardware_id
    if keras.backend.backend() == "tensorflow":
        import tensorflow as tf

        numbers = []
        for gpu in tf.config.get_visible_devices("GPU"):
            logical_devices = tf.config.get_logical_device_configuration(gpu) or [gpu]
            numbers += [int(gpu.name.rpartition(":")[2])] * len(logical_devices)
        return numbers[index]
    return index


def _bus_id(cuda_number: int) -> bytes:
    """Ask CUDA's driver, which the backend has started already, where a GPU is plugged in."""
    driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    gpu, bus_id = ctypes.c_int(), ctypes.create_string_buffer(32)
    if driver.cuDeviceGet(ctypes.pointer(gpu), cuda_number) or driver.cuDeviceGetPCIBusId(bus_id, len(bus_id), gpu):
        raise OSError(f"CUDA has no GPU {cuda_number}.")
    return bus_id.value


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
