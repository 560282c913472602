"""What the consumers of all Keras backends share: finding the step, and putting the model back as it was."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator

import keras

from dsource import elements, keras_compat
from dsource.errors import DsourceError
from dsource.modes import Mode
from dsource.nest import Batch, Element
from dsource.pipeline.python.batches import Batches
from dsource.profiling.consumers.base import Consumer
from dsource.profiling.consumers.devices import on_device
from dsource.profiling.consumers.frameworks import FRAMEWORKS
from dsource.profiling.consumers.rewinding import rewound_after

_FUNCTIONS = {Mode.TRAIN: "train_function", Mode.EVAL: "test_function", Mode.INFER: "predict_function"}


class KerasConsumer(Consumer):
    """Runs the function that `fit`, `evaluate` or `predict` would, for the train, eval or infer mode."""

    device: str

    def __init__(self, model: keras.Model, mode: Mode, device: str) -> None:
        if not isinstance(model, keras.Model):
            found = keras_compat.type_name(model)
            raise DsourceError(f"`model` must be a keras.Model, not a {found}. For a wait, use step_time.")
        if mode is not Mode.INFER and not model.compiled:
            raise DsourceError("The model is not compiled, so it has no step to time. Call model.compile(...) first.")
        if getattr(model, "steps_per_execution", 1) != 1:
            self.notes = ("Steps were timed one at a time, as with steps_per_execution=1.",)
        self.model, self.mode, self.device = model, mode, device
        self.name, self.backend = model.name, keras.backend.backend()
        self.has_own_memory = device != "cpu:0"
        # The code that made the model may have set a dtype policy, which Keras keeps for that thread alone.
        self._adopt_settings = keras_compat.settings_of_this_thread()
        self._function: Callable[..., Element] | None = None

    @contextlib.contextmanager
    def borrowing(self) -> Iterator[None]:
        # A PrivateModel would count these steps, which are undone, against its guarantee.
        with rewound_after(self.model), getattr(self.model, "_rehearsal", contextlib.nullcontext)():
            self.model.steps_per_execution = 1
            try:
                yield
            finally:
                self._function = None

    def step_function(self, batch: Batch) -> Callable[..., Element]:
        """Return Keras' function for one step. The first call builds the model for `batch`."""
        if self._function is None:
            self._adopt_settings()
            self.build(batch)
            name = _FUNCTIONS[self.mode]
            getattr(self.model, f"make_{name}")(force=True)
            self._function = getattr(self.model, name)
        return self._function

    def traced(self, function: Callable[..., Element]) -> Callable[..., Element]:
        """Return a function of layers as a graph, if the backend can trace one that changes their state."""
        return function

    def peak_bytes(self) -> int | None:
        return FRAMEWORKS[keras.backend.backend()].peak_bytes(self.device)

    def feed(self, batches: Iterable[Element]) -> Iterable[Element]:
        if not isinstance(batches, Batches):
            return batches
        # As in `fit`, the backend's own tensors stay where they are: on the device, or in pinned memory.
        twin = batches.unconverted()
        twin.convert = functools.partial(elements.to_numpy, keeps=keras.ops.is_tensor)
        return twin

    def build(self, batch: Batch) -> None:
        with on_device(self.device):
            if self.mode is not Mode.INFER:
                keras_compat.build_for_training(self.model, batch)
            elif not self.model.built:
                self.model(keras.utils.unpack_x_y_sample_weight(batch)[0])
