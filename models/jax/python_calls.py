"""Calling a loss's Python functions from compiled code, and getting their errors back."""

import contextlib
import logging
import re
from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from dsource.errors import DsourceError
from dsource.nest import Element

_Function = Callable[[np.ndarray, np.ndarray], np.ndarray]
_OWN_MESSAGE = re.compile(r"(?s).*DsourceError: (.*)")
_OWN_SCOPE = "dsource_python_loss"


def losses_from_python(
    value: _Function | None, gradient: _Function, scores: Element, labels: Element, *, axes: slice, joins_mapped: bool
) -> jax.Array:
    """Return the losses, which have these axes of the scores, with `gradient` as their derivative.

    Under `vmap`, the functions are called once for each mapped batch, or with `joins_mapped` once for them all.
    """
    rank, shape = scores.ndim, scores.shape[axes]

    def call(function: _Function, shape: tuple[int, ...], scores: jax.Array, labels: jax.Array) -> jax.Array:
        def on_host(scores: Element, labels: Element) -> np.ndarray:
            mapped = scores.shape[: scores.ndim - rank]
            scores, labels = (_merged(np.asarray(array), len(mapped)) for array in (scores, labels))
            if joins_mapped:
                return function(_merged(scores, 2), _merged(labels, 2)).reshape(*mapped, *shape)
            return np.stack(list(map(function, scores, labels))).reshape(*mapped, *shape)

        result = jax.ShapeDtypeStruct(shape, scores.dtype)
        with jax.named_scope(_OWN_SCOPE):
            return jax.pure_callback(on_host, result, scores, labels, vmap_method="broadcast_all")

    @jax.custom_vjp
    def losses(scores: jax.Array, labels: jax.Array) -> jax.Array:
        if value is None:
            return jnp.zeros(shape, scores.dtype)
        return call(value, shape, scores, labels)

    def backward(arguments: tuple[jax.Array, jax.Array], upstream: jax.Array) -> tuple[jax.Array, None]:
        rows = call(gradient, arguments[0].shape, *arguments)
        return rows * upstream.reshape(shape + (1,) * (rank - len(shape))), None

    losses.defvjp(lambda *arguments: (losses(*arguments), arguments), backward)
    with own_errors_unwrapped():  # For a call outside of compiled code.
        return losses(scores, jnp.asarray(labels))


def is_own_call(equation: core.JaxprEqn) -> bool:
    """Return whether `losses_from_python` made the equation."""
    return _OWN_SCOPE in str(equation.source_info.name_stack)


def _merged(array: np.ndarray, axes: int) -> np.ndarray:
    """Return the array with one axis in place of its first few, which may be none."""
    return array.reshape(int(np.prod(array.shape[:axes])), *array.shape[axes:])


@contextlib.contextmanager
def own_errors_unwrapped() -> Iterator[None]:
    """Raise what a Python loss says, which JAX logs and wraps in pages of its own."""

    def is_foreign(record: logging.LogRecord) -> bool:
        return not (record.exc_info and isinstance(record.exc_info[1], DsourceError))

    logger = logging.getLogger(jax.pure_callback.__module__)
    logger.addFilter(is_foreign)
    try:
        yield
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        own = _OWN_MESSAGE.match(str(error))
        if own is None:
            raise
        raise DsourceError(own[1].strip()) from error
    finally:
        logger.removeFilter(is_foreign)
