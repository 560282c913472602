"""Noticing the steps in which the train function is traced or compiled."""

import inspect
from typing import Any

import keras

_QUICKEST_COMPILATION = 0.01


class TraceWatch:
    def __init__(self, model: keras.Model) -> None:
        self._function = _tf_function(model)
        self._count = self._function.experimental_get_tracing_count() if self._function else 0
        self._compiles_each_shape = model.jit_compile and not model.run_eagerly
        self._shapes: set[tuple[Any, ...]] = set()

    def was_traced(self, batch: Any, work: float, usual_work: float) -> bool:
        """Whether the step on `batch`, which took `work` seconds, was traced. `usual_work` may be NaN."""
        traced = False
        if self._function is not None:
            count = self._function.experimental_get_tracing_count()
            traced, self._count = count > self._count, count
        if self._compiles_each_shape and (shapes := shapes_of(batch)) not in self._shapes:
            self._shapes.add(shapes)
            # XLA keeps no count. A new shape that ran at the usual speed was compiled by an earlier `fit`.
            traced = traced or (work > _QUICKEST_COMPILATION and not work < 1.5 * usual_work)
        return traced


def shapes_of(batch: Any) -> tuple[Any, ...]:
    if isinstance(batch, dict):
        batch = list(batch.values())
    if isinstance(batch, tuple | list):
        return tuple([shape for part in batch for shape in shapes_of(part)])
    return (tuple(batch.shape),) if hasattr(batch, "shape") else ()


def _tf_function(model: keras.Model) -> Any:
    """The `tf.function` that Keras' train function calls, if there is one."""
    if not inspect.isfunction(model.train_function):
        return None
    step = inspect.getclosurevars(model.train_function).nonlocals.get("one_step_on_data")
    function = getattr(step, "__wrapped__", None)
    return function if hasattr(function, "experimental_get_tracing_count") else None
