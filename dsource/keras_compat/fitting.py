"""Inside a running `fit`."""

from __future__ import annotations

import inspect
import weakref
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, TypeAlias

from dsource.keras_compat.missing import private_parts
from dsource.nest import Element

if TYPE_CHECKING:
    import keras

Logs: TypeAlias = dict[str, Element]
StepFunction: TypeAlias = Callable[[Element], Logs]
# For each step: the number of its first batch, in later versions that of its last, and the iterator that it reads.
EpochSteps: TypeAlias = Iterator[tuple[Any, ...]]


class RunningFit:
    """The callback list and the epoch iterator of a call to Keras' own `fit`."""

    def __init__(self, callbacks: keras.callbacks.CallbackList, epoch_iterator: Any) -> None:
        self.callbacks = callbacks
        self._epoch_iterator = epoch_iterator

    @property
    def runs_ahead_of_device(self) -> bool:
        """Whether Keras starts the next step without waiting for the last one's logs."""
        return getattr(self.callbacks, "_async_train", True)

    @property
    def is_intercepted(self) -> bool:
        return "_enumerate_iterator" in vars(self._epoch_iterator)

    def intercept_epochs(self, wrap: Callable[[EpochSteps], EpochSteps]) -> None:
        """Pass each epoch's steps through `wrap`."""
        # Weakly, or the cycle would keep the pipeline's threads and buffers alive after `fit`.
        steps = weakref.WeakMethod(self._epoch_iterator._enumerate_iterator)
        self._epoch_iterator._enumerate_iterator = lambda: wrap(steps()())  # type: ignore[misc]


SHOULD_VALIDATE = "keras:Model._should_eval"
SHOULD_SAVE_ON_BATCH = "keras:callbacks.ModelCheckpoint._should_save_on_batch"
SAVE_CHECKPOINT = "keras:callbacks.ModelCheckpoint._save_model"


@private_parts()
def intercept_all_epochs(
    set_attribute: Callable[[object, str, object], None],
    wrap: Callable[[EpochSteps, int | None, Callable[[], None]], EpochSteps],
) -> None:
    """Pass every pass of `fit`, `evaluate` and `predict` through `wrap(steps, their number, end_epoch)`."""
    from keras.src.trainers.epoch_iterator import EpochIterator

    original = EpochIterator._enumerate_iterator

    def enumerate_steps(iterator: Any) -> EpochSteps:
        batches = iterator.num_batches
        count = -(-batches // iterator.steps_per_execution) if batches and batches > 0 else None
        return wrap(original(iterator), count, iterator.data_adapter.on_epoch_end)

    set_attribute(EpochIterator, "_enumerate_iterator", enumerate_steps)


def running_fit() -> RunningFit | None:
    """Return the nearest `fit` on the stack, if it is Keras' own, which keeps these parts in local variables."""
    import keras

    frame = inspect.currentframe()
    while frame is not None and frame.f_code.co_name != "fit":
        frame = frame.f_back
    if frame is None:
        return None
    callbacks, epoch_iterator = frame.f_locals.get("callbacks"), frame.f_locals.get("epoch_iterator")
    if isinstance(callbacks, keras.callbacks.CallbackList) and hasattr(epoch_iterator, "_enumerate_iterator"):
        return RunningFit(callbacks, epoch_iterator)
    return None
