"""The ways to compute per-example gradients. Imports no framework."""

import warnings
from collections.abc import Sequence
from typing import NamedTuple

from dsource.errors import DsourceError

METHODS = ("auto", "rules", "vectorized", "loop")
MEMORY_LIMIT = 2**30


class Choice(NamedTuple):
    """How one variable's per-example gradients are computed."""

    variable: str
    method: str
    """`rules`, `vectorized` or `loop`; `none` if the loss does not depend on the variable."""
    reason: str


def check_options(method: str, memory_limit: int) -> None:
    if method not in METHODS:
        raise DsourceError(f"Unknown method {method!r}. Choose one of: {', '.join(METHODS)}.")
    if not memory_limit > 0:
        raise DsourceError(f"memory_limit is a positive number of bytes, not {memory_limit!r}.")


def warn_of_fallback(choices: Sequence[Choice], method: str, *, stacklevel: int) -> None:
    """Warn if a variable does not get the method that was asked for."""
    others = [choice for choice in choices if choice.method not in (method, "none")]
    if method == "auto" or not others:
        return
    variables = others[0].variable
    if len(others) > 1:
        variables += f" (and {len(others) - 1} more)"
    message = f"method={method!r} falls back to {others[0].method!r} for {variables}: {others[0].reason}."
    warnings.warn(message, stacklevel=stacklevel + 1)


def require_backend(name: str) -> None:
    import keras

    if keras.backend.backend() not in ("tensorflow", "jax"):
        raise DsourceError(
            f"{name} needs Keras' TensorFlow or JAX backend, but the backend is {keras.backend.backend()!r}. "
            "Set KERAS_BACKEND=tensorflow or KERAS_BACKEND=jax before importing Keras."
        )
