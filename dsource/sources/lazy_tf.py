"""`tf`, imported at its first use, so that telling formats apart and reading arrays need no TensorFlow."""

import importlib
import importlib.util
import os
import sys
from typing import TYPE_CHECKING


class _LazyTensorFlow:
    def __getattr__(self, name: str) -> object:
        if name.startswith("_"):  # Tools that inspect a module's globals ask for such names.
            raise AttributeError(name)
        return getattr(importlib.import_module("tensorflow"), name)


def is_tensorflow_wanted(*, even_on_other_backends: bool = False) -> bool:
    """Return False if TensorFlow is absent, or if Keras runs on another backend and nothing has imported it."""
    if "tensorflow" in sys.modules:
        return sys.modules["tensorflow"] is not None
    backend = os.environ.get("KERAS_BACKEND") or "tensorflow"
    if "keras" in sys.modules:
        backend = sys.modules["keras"].backend.backend()
    return (even_on_other_backends or backend == "tensorflow") and importlib.util.find_spec("tensorflow") is not None


if TYPE_CHECKING:
    import tensorflow as tf
else:
    tf = _LazyTensorFlow()
