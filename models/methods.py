"""The ways to compute per-example gradients. Imports no TensorFlow."""

from dsource.errors import DsourceError

METHODS = ("auto", "rules", "vectorized", "loop")
MEMORY_LIMIT = 2**30


def check_options(method: str, memory_limit: int) -> None:
    if method not in METHODS:
        raise DsourceError(f"Unknown method {method!r}. Choose one of: {', '.join(METHODS)}.")
    if not memory_limit > 0:
        raise DsourceError(f"memory_limit is a positive number of bytes, not {memory_limit!r}.")


def require_tensorflow(name: str) -> None:
    import keras

    if (backend := keras.backend.backend()) != "tensorflow":
        raise DsourceError(
            f"{name} needs Keras' TensorFlow backend, but the backend is {backend!r}. "
            "Set KERAS_BACKEND=tensorflow before importing Keras."
        )
