"""Choosing the device, and reading a GPU's own counters."""

import contextlib
import ctypes
import importlib.util
import re
import sys
from collections.abc import Callable, Iterator

from dsource.errors import DsourceError
from dsource.profiling.consumers.frameworks import FRAMEWORKS, JAX, TORCH, Framework

# What PyTorch and JAX call the GPUs of Apple and Intel.
_OTHER_GPUS = ("mps", "metal", "xpu")
# NVML averages utilization over up to a second, so steps must have run for that long before it is read.
UTILIZATION_SECONDS = 1.0


def choose_device(asked: str | None) -> str:
    """Return a name such as `gpu:0`: by default, that of the device on which Keras' backend would train."""
    framework = _keras_framework()
    devices = framework.devices()
    if asked is None:
        if framework is TORCH:
            return _default_on_torch(devices)
        return devices[0]
    match = re.fullmatch(rf"/?(?:device:)?(cpu|gpu|cuda|tpu|{'|'.join(_OTHER_GPUS)})(?::(\d+))?", asked.lower())
    if not match:
        raise DsourceError(f"Unknown device {asked!r}. Give cpu, gpu, gpu:N or tpu.")
    kind, index = match[1].replace("cuda", "gpu"), int(match[2] or 0)
    kinds = (kind, *_OTHER_GPUS) if kind == "gpu" else (kind,)
    for name in (f"{each}:{index}" for each in kinds):
        if name in devices:
            return name
    raise DsourceError(
        f"There is no {kind}:{index}: Keras' {framework.name} backend sees only {', '.join(devices)}. "
        f"Check the driver, CUDA_VISIBLE_DEVICES and that {framework.name} is built for it, or use --device cpu."
    )


def on_device(device: str) -> contextlib.AbstractContextManager[None]:
    """Return Keras' scope for a device that `choose_device` gave."""
    import keras

    framework = _keras_framework()
    if framework is JAX:
        return JAX.module.default_device(JAX.device(device))
    if framework is TORCH:
        return keras.device(TORCH.device(device))
    return keras.device(device)


@contextlib.contextmanager
def gpu_counters(backend: str | None, device: str | None) -> Iterator[tuple[str, Callable[[], float]] | None]:
    """Yield a GPU's name and a function that reads its utilization (0 to 1). None without a GPU or nvidia-ml-py."""
    found = None
    with contextlib.ExitStack() as stack:
        if backend and device and device.startswith("gpu") and importlib.util.find_spec("pynvml"):
            import pynvml

            with contextlib.suppress(pynvml.NVMLError, OSError):
                pynvml.nvmlInit()
                stack.callback(pynvml.nvmlShutdown)
                # NVML numbers all of the machine's GPUs, and CUDA only the visible ones, by default fastest first.
                gpu = pynvml.nvmlDeviceGetHandleByPciBusId(_bus_id(FRAMEWORKS[backend].cuda_number(device)))
                pynvml.nvmlDeviceGetUtilizationRates(gpu)  # A MIG slice has none.
                found = pynvml.nvmlDeviceGetName(gpu), lambda: pynvml.nvmlDeviceGetUtilizationRates(gpu).gpu / 100
        yield found


def _keras_framework() -> Framework:
    import keras

    backend = keras.backend.backend()
    if backend not in FRAMEWORKS:
        raise DsourceError(f"Keras' {backend} backend cannot train. Set KERAS_BACKEND to tensorflow, jax or torch.")
    return FRAMEWORKS[backend]


def _default_on_torch(devices: list[str]) -> str:
    """Keras chooses for PyTorch, whose own default is always the CPU."""
    import keras

    chosen = keras.ops.zeros(()).device
    name = f"{chosen.type.replace('cuda', 'gpu')}:{chosen.index or 0}"
    if name not in devices:
        raise DsourceError(f"dsource cannot time PyTorch's steps on {chosen}. Use --step-time, or --device cpu.")
    return name


def _bus_id(cuda_number: int) -> bytes:
    """Ask CUDA's driver, which the backend has started already, where a GPU is plugged in."""
    driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    gpu, bus_id = ctypes.c_int(), ctypes.create_string_buffer(32)
    if driver.cuDeviceGet(ctypes.pointer(gpu), cuda_number) or driver.cuDeviceGetPCIBusId(bus_id, len(bus_id), gpu):
        raise OSError(f"CUDA has no GPU {cuda_number}.")
    return bus_id.value
