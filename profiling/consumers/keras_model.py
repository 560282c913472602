"""What the consumers of all Keras backends share."""

import contextlib
import copy
import importlib
from collections.abc import Callable, Iterator
from typing import Any

import keras
from keras.src.backend.common.global_state import GLOBAL_STATE_TRACKER as _SETTINGS

from dsource.errors import DsourceError
from dsource.modes import Mode
from dsource.profiling.consumers.base import Consumer
from dsource.profiling.consumers.rewind import rewound_after
from dsource.profiling.measure.devices import on_device

_FUNCTIONS = {Mode.TRAIN: "train_function", Mode.EVAL: "test_function", Mode.INFER: "predict_function"}
_BACKENDS = {"tensorflow": "TensorFlowConsumer", "jax": "JaxConsumer", "torch": "TorchConsumer"}


class KerasConsumer(Consumer):
    """Runs the function that `fit`, `evaluate` or `predict` would, for the train, eval or infer mode."""

    device: str

    def __init__(self, model: keras.Model, mode: Mode, device: str) -> None:
        self.model, self.mode, self.device = model, mode, device
        self.name, self.backend = model.name, keras.backend.backend()
        self.has_own_memory = device != "cpu:0"
        self._adopt_settings = settings_of_this_thread()
        self._function: Any = None

    @contextlib.contextmanager
    def borrowing(self) -> Iterator[None]:
        # A PrivateModel would count these steps, which are undone, against its guarantee.
        with rewound_after(self.model), getattr(self.model, "_rehearsal", contextlib.nullcontext)():
            self.model.steps_per_execution = 1
            try:
                yield
            finally:
                self._function = None

    def step_function(self, batch: Any) -> Any:
        if self._function is None:
            self._adopt_settings()
            self.build(batch)
            name = _FUNCTIONS[self.mode]
            getattr(self.model, f"make_{name}")(force=True)
            self._function = getattr(self.model, name)
        return self._function

    def build(self, batch: Any) -> None:
        with on_device(self.device):
            if self.mode is not Mode.INFER:
                self.model._symbolic_build(data_batch=batch)
            elif not self.model.built:
                self.model(keras.utils.unpack_x_y_sample_weight(batch)[0])


def settings_of_this_thread() -> Callable[[], None]:
    """Keras keeps its dtype policy and such per thread. Call the result on another thread to use them there."""
    settings = {name: copy.copy(value) if type(value) is list else value for name, value in vars(_SETTINGS).items()}
    return lambda: vars(_SETTINGS).update(settings)


def consumer_for(model: Any, mode: Mode, device: str) -> KerasConsumer:
    backend = keras.backend.backend()
    if not isinstance(model, keras.Model):
        raise DsourceError(f"`model` must be a keras.Model, not a {type(model).__name__}. For a wait, use step_time.")
    if backend not in _BACKENDS:
        raise DsourceError(f"Keras' {backend} backend cannot train. Set KERAS_BACKEND to tensorflow, jax or torch.")
    if mode is not Mode.INFER and not model.compiled:
        raise DsourceError("The model is not compiled, so it has no step to time. Call model.compile(...) first.")
    module = importlib.import_module(f"dsource.profiling.consumers.on_{backend}")
    return getattr(module, _BACKENDS[backend])(model, mode, device)
