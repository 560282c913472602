"""How Keras runs its steps on JAX."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

from dsource.keras_compat.missing import private_parts
from dsource.nest import Batch, Element

if TYPE_CHECKING:
    import keras


# What a step function returns in place of the state if it has assigned the variables. Keras then assigns none.
NO_JAX_STATE: tuple[list[Element], ...] = ([], [], [], [])


class JaxTrainerHooks:
    """A mixin, to list before `keras.Model`, for a `train_step` that takes a batch, compiles itself and assigns."""

    _jit_compile: bool
    train_function: object

    def make_train_function(self: keras.Model, force: bool = False) -> None:
        if self.train_function is not None and not force:
            return
        as_compiled, self._jit_compile = self._jit_compile, False
        try:
            self.train_function = self._make_function(lambda state, data: (self.train_step(data), NO_JAX_STATE))
        finally:
            self._jit_compile = as_compiled

    def _purge_model_variables(self, *args: bool, **kwargs: bool) -> None:
        """Do nothing. Keras would empty the variables for the length of an epoch, and for good after an error."""

    def _get_jax_state(self: keras.Model, **options: bool) -> Element:
        """Give `evaluate` and `predict` copies. Their steps use up the arrays, so Ctrl-C would leave no weights."""
        import keras

        state = keras.Model._get_jax_state(self, **options)
        if options.get("purge_model_variables") and not options.get("optimizer_variables"):
            return keras.tree.map_structure(keras.ops.copy, state)
        return state


@contextmanager
def forgetting_jax_state(model: keras.Model) -> Iterator[None]:
    """After an interruption, keep Keras from assigning the used-up arrays of its last step to the variables."""
    try:
        yield
    finally:
        model._jax_state = None


def jax_state_in_fit(model: keras.Model) -> Mapping[str, Sequence[Element]]:
    """Return the arrays that the latest step of an epoch produced, by kind. It is empty between epochs."""
    return getattr(model, "_jax_state", None) or {}


@private_parts()
def distribute_jax_batch(batch: Batch) -> Element:
    """Lay a batch out over the devices of the current `keras.distribution`."""
    from keras.src.backend.jax import trainer

    if hasattr(trainer, "_distribute_data"):  # Its name in Keras 3.13 and earlier.
        return trainer._distribute_data(batch)
    return trainer._data_to_jax_arrays_on_devices(batch)


def take_back_jax_state(model: keras.Model) -> None:
    """Give a model its values again, if its `fit` on JAX was left half way."""
    if getattr(model, "_jax_state", None):
        (getattr(model, "jax_state_sync", None) or model.state_sync)()
