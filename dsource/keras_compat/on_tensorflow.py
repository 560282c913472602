"""How Keras runs its steps on TensorFlow."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any

from dsource import nest
from dsource.keras_compat.fitting import Logs, StepFunction
from dsource.keras_compat.missing import private_parts
from dsource.nest import Batch, Element, Specs

if TYPE_CHECKING:
    import keras
    import tensorflow as tf


@private_parts()
def own_strategy(model: keras.Model) -> tf.distribute.Strategy | None:
    """Return the strategy under which a TensorFlow model was made, if any."""
    return model._distribute_strategy


class TensorFlowTrainerHooks:
    """A mixin, to list before `keras.Model`, with hooks into how Keras runs steps on TensorFlow."""

    _jit_compile: bool

    def _adapt_step(self, step: StepFunction) -> tuple[StepFunction, bool]:
        """Return what to run for a train or test step, and whether XLA compiles the whole of it."""
        raise NotImplementedError

    def _step_scope(self, step: StepFunction) -> AbstractContextManager[None]:
        """Return a context to be open whenever the traced step runs."""
        raise NotImplementedError

    def _build_under_strategy(self, batch: Batch) -> None:
        """Build the model from one replica's batch, or the spec of it. The strategy's scope is open."""
        raise NotImplementedError

    def _make_function(self, step_function: StepFunction) -> Callable[..., Logs]:
        as_compiled = self._jit_compile
        adapted, self._jit_compile = self._adapt_step(step_function)
        try:
            function = super()._make_function(adapted)  # type: ignore[misc]
        finally:
            self._jit_compile = as_compiled

        @functools.wraps(function)
        def in_scope(iterator: Iterator[Element]) -> Logs:
            with self._step_scope(step_function):
                return function(iterator)

        return in_scope

    def _maybe_symbolic_build(self: keras.Model, iterator: Any = None, data_batch: Batch = None) -> None:
        # Keras averages the replicas' first batches to learn their shapes, which fails for uneven or remote ones.
        if own_strategy(self) is None:
            return
        if iterator is not None:
            specs = iterator._distributed_dataset.element_spec
            data_batch = nest.map_structure(lambda spec: getattr(spec, "_value_specs", [spec])[0], specs)
        with self.distribute_strategy.scope():
            self._build_under_strategy(data_batch)


def _step_behind(train_function: object) -> object:
    """Return the function of one batch inside the `train_function` that Keras makes on TensorFlow, or None."""
    if not inspect.isfunction(train_function):
        return None
    step = inspect.getclosurevars(inspect.unwrap(train_function)).nonlocals.get("one_step_on_data")
    if inspect.isfunction(step):  # Later versions wrap the `tf.function` once more.
        return getattr(step, "__wrapped__", step)
    return step


def has_stock_train_function(model: keras.Model) -> bool:
    """Return whether a TensorFlow model's `train_function` is the one that Keras makes."""
    return _step_behind(model.train_function) is not None


def tracing_counter(model: keras.Model) -> Callable[[], int]:
    """Return a function that counts the traces of the `tf.function` behind `train_function`: 0 if there is none."""
    return getattr(_step_behind(model.train_function), "experimental_get_tracing_count", lambda: 0)


def trace_as_fit_would(model: keras.Model, element_spec: Specs) -> None:
    """Prepare a TensorFlow model for batches that are fetched in Python and handed to `train_function`.

    Older versions of Keras fetch inside the graph, and so trace the step once, for the data set's spec. Given
    batches, they would trace it for each batch's own shapes, unless that first trace is there to be reused.
    """
    import tensorflow as tf

    step = _step_behind(model.train_function)
    if step is None or not hasattr(step, "get_concrete_function"):
        return
    fetches_in_python = "get_next_as_optional" in inspect.unwrap(model.train_function).__code__.co_names
    has_optionals = any(isinstance(spec, tf.OptionalSpec) for spec in tf.nest.flatten(element_spec))
    if not fetches_in_python and not has_optionals:
        step.get_concrete_function(element_spec)
