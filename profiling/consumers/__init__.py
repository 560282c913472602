"""What takes the batches: a Keras model on one of its backends, or a wait.

`base` is the interface. `keras_model` holds what `on_tensorflow`, `on_jax` and `on_torch` share, and `devices` says
where a model runs, by asking `frameworks`. `rewinding` undoes its steps. Importing this package imports no framework.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from dsource.inputs import Inputs
from dsource.modes import Mode
from dsource.profiling.consumers.base import Consumer, WaitingConsumer
from dsource.profiling.consumers.devices import choose_device, on_device
from dsource.reading import supervised

if TYPE_CHECKING:
    import keras

    from dsource.profiling.consumers.keras_model import KerasConsumer

__all__ = ["Consumer", "WaitingConsumer", "model_consumer"]

# Making a model reads some data, so it too has a timeout, longer by this much.
_MODEL_SECONDS = 120.0


def model_consumer(
    make_model: Callable[[Inputs], keras.Model], inputs: Inputs, *, mode: Mode | None = None, device: str | None = None
) -> KerasConsumer:
    """Make the model on its device, under the one reader, as a consumer for `mode`: by default, that of the data."""
    chosen = choose_device(device)

    def make() -> KerasConsumer:
        with on_device(chosen):
            model = make_model(inputs)
        return _backend_class()(model, mode or inputs.mode, chosen)

    return supervised(make, timeout=inputs.timeout + _MODEL_SECONDS, diagnose=inputs.loader.diagnose_stall)


def _backend_class() -> type[KerasConsumer]:
    import keras

    backend = keras.backend.backend()
    if backend == "tensorflow":
        from dsource.profiling.consumers.on_tensorflow import TensorFlowConsumer

        return TensorFlowConsumer
    if backend == "jax":
        from dsource.profiling.consumers.on_jax import JaxConsumer

        return JaxConsumer
    from dsource.profiling.consumers.on_torch import TorchConsumer

    return TorchConsumer
