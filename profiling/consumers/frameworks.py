"""What TensorFlow, JAX and PyTorch each say about their devices, whose names are like `gpu:0`, `tpu:0` and `mps:0`.

Most questions start a framework, which then takes the GPU's memory. So ask only Keras' backend, or one that `started`
has returned.
"""

import abc
import contextlib
import sys
from collections.abc import Callable, Sequence
from typing import Any

from dsource.nest import Element


class Framework(abc.ABC):
    name: str
    prefetch_advice: str  # how a loop of the user's own hides the copy of its batches

    @property
    def module(self) -> Any:
        return sys.modules[self.name]

    @abc.abstractmethod
    def has_started(self) -> bool:
        """Return whether it may have work on a device, without starting it."""

    @abc.abstractmethod
    def devices(self) -> list[str]:
        """Return all its devices, with the one that it uses by default first."""

    def accelerators_in_use(self) -> list[str]:
        return [device for device in self.devices() if not device.startswith("cpu") and self.peak_bytes(device)]

    @abc.abstractmethod
    def peak_bytes(self, device: str) -> int | None: ...

    @abc.abstractmethod
    def wait(self) -> None:
        """Wait for all the work that it has queued."""

    def watch_queue(self) -> Callable[[], bool]:
        """Return a function that tells any thread, without waiting, whether queued work is still running."""
        return lambda: False

    @abc.abstractmethod
    def send(self, arrays: Sequence[Element], device: str) -> None:
        """Copy arrays from the host to a device, and wait until they are there."""

    def cuda_number(self, device: str) -> int:
        """Return CUDA's number for a GPU. TensorFlow and JAX can each hide some of CUDA's."""
        return _index(device)


class TensorFlow(Framework):
    name = "tensorflow"
    prefetch_advice = 'End the tf.data pipeline with .apply(tf.data.experimental.prefetch_to_device("/gpu:0")).'

    def has_started(self) -> bool:
        contexts = sys.modules.get("tensorflow.python.eager.context")
        return contexts is not None and getattr(contexts.context_safe(), "_initialized", False)

    def devices(self) -> list[str]:
        counts = {kind: len(self.module.config.list_logical_devices(kind.upper())) for kind in ("tpu", "gpu", "cpu")}
        return [f"{kind}:{index}" for kind, count in counts.items() for index in range(count)]

    def peak_bytes(self, device: str) -> int | None:
        if not device.startswith("cpu"):
            with contextlib.suppress(ValueError):  # A plug-in's device may keep no count.
                return self.module.config.experimental.get_memory_info(device.upper())["peak"]
        return None

    def wait(self) -> None:
        if self.module.config.get_visible_devices("GPU"):
            self.module.test.experimental.sync_devices()

    def send(self, arrays: Sequence[Element], device: str) -> None:
        tf = self.module
        with tf.device("cpu:0"):  # An eager tensor keeps each copy that was made of it, and a new one has none.
            fresh = [tf.identity(array) for array in arrays]
        with tf.device(device):
            for tensor in fresh:
                tf.identity(tensor)
        self.wait()

    def cuda_number(self, device: str) -> int:
        config, numbers = self.module.config, []
        for gpu in config.get_visible_devices("GPU"):
            logical_devices = config.get_logical_device_configuration(gpu) or [gpu]
            numbers += [_index(gpu.name)] * len(logical_devices)
        return numbers[_index(device)]


class Jax(Framework):
    name = "jax"
    prefetch_advice = "Prefetch to the device: call jax.device_put on batches a few steps ahead, in a thread."

    def has_started(self) -> bool:
        # `backends_are_initialized` takes a lock, which a forked worker may have inherited closed.
        return bool(getattr(sys.modules.get("jax._src.xla_bridge"), "_backends", None))

    def devices(self) -> list[str]:
        return list(self._by_name())

    def device(self, name: str) -> Any:
        return self._by_name()[name]

    def peak_bytes(self, device: str) -> int | None:
        return (self.device(device).memory_stats() or {}).get("peak_bytes_in_use")

    def wait(self) -> None:
        self.wait_for(self.module.live_arrays())

    def wait_for(self, arrays: Sequence[Element]) -> None:
        for array in arrays:
            if not array.is_deleted():  # A later step has taken its buffer.
                array.block_until_ready()

    def watch_queue(self) -> Callable[[], bool]:
        pending = list(filter(_is_pending, self.module.live_arrays()))

        def is_busy() -> bool:
            while pending and not _is_pending(pending[-1]):
                pending.pop()
            return bool(pending)

        return is_busy

    def send(self, arrays: Sequence[Element], device: str) -> None:
        self.wait_for(self.module.device_put(list(arrays), self.device(device)))

    def cuda_number(self, device: str) -> int:
        return self.device(device).local_hardware_id

    def _by_name(self) -> dict[str, Any]:
        groups = [self.module.local_devices()]
        with contextlib.suppress(RuntimeError):  # JAX_PLATFORMS may leave out the CPU.
            groups.append(self.module.local_devices(backend="cpu"))
        return {f"{each.platform.lower()}:{index}": each for group in groups for index, each in enumerate(group)}


class Torch(Framework):
    name = "torch"
    prefetch_advice = "Set pin_memory=True, and copy the next batch on a second stream with non_blocking=True."

    def has_started(self) -> bool:
        if not hasattr(sys.modules.get("torch"), "xpu"):
            return False
        torch = self.module
        return torch.cuda.is_initialized() or torch.xpu.is_initialized() or torch.mps.is_available()

    def devices(self) -> list[str]:
        names = []
        for kind, library in self._libraries().items():
            if library.is_available():
                names += [f"{kind}:{index}" for index in range(library.device_count())]
        if self.module.cuda.is_initialized():  # Each rank chooses a GPU of its own.
            names.insert(0, f"gpu:{self.module.cuda.current_device()}")
        return [*dict.fromkeys(names), "cpu:0"]

    def accelerators_in_use(self) -> list[str]:
        names = []
        for kind, library in self._libraries().items():
            if kind == "mps":
                if library.is_available() and library.current_allocated_memory():
                    names.append("mps:0")
            elif library.is_initialized():
                in_use = filter(library.memory_allocated, range(library.device_count()))
                names += [f"{kind}:{index}" for index in in_use]
        return names

    def device(self, name: str) -> str:
        # PyTorch copies a tensor from "cpu" to "cpu:0", and the copy of a weight gets no gradient.
        return "cpu" if name == "cpu:0" else name.replace("gpu", "cuda")

    def peak_bytes(self, device: str) -> int | None:
        if device.startswith(("cpu", "mps")):
            return None
        return self._library(device).max_memory_allocated(_index(device))

    def wait(self) -> None:
        for device in self.accelerators_in_use():
            self.wait_on(device)

    def wait_on(self, device: str) -> None:
        if device.startswith("mps"):
            self.module.mps.synchronize()
        elif not device.startswith("cpu"):
            self._library(device).synchronize(_index(device))

    def stream(self, device: str) -> Any:
        """Return the stream to which this thread gives a device its work, or None if the device has no streams."""
        if device.startswith(("cpu", "mps")):
            return None
        return self._library(device).current_stream(_index(device))

    def watch_queue(self) -> Callable[[], bool]:
        streams = [stream for stream in map(self.stream, self.accelerators_in_use()) if stream is not None]
        return lambda: not all(stream.query() for stream in streams)

    def send(self, arrays: Sequence[Element], device: str) -> None:
        for array in arrays:
            self.module.as_tensor(array, device=self.device(device))
        self.wait_on(device)

    def _libraries(self) -> dict[str, Any]:
        return {"gpu": self.module.cuda, "mps": self.module.mps, "xpu": self.module.xpu}

    def _library(self, device: str) -> Any:
        return self._libraries()[device.partition(":")[0]]


TENSORFLOW, JAX, TORCH = TensorFlow(), Jax(), Torch()
# TensorFlow comes last, since beside another it only reads the data.
FRAMEWORKS: dict[str, Framework] = {framework.name: framework for framework in (TORCH, JAX, TENSORFLOW)}


def started() -> list[Framework]:
    """Return those that the process has used, and not merely imported."""
    return [framework for framework in FRAMEWORKS.values() if framework.has_started()]


def _index(device: str) -> int:
    return int(device.rpartition(":")[2])


def _is_pending(array: Element) -> bool:
    try:
        return not (array.is_deleted() or array.is_ready())
    except RuntimeError:  # Another thread has just given its buffer to a step.
        return False
