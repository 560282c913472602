"""`tf`, imported at its first use, so that telling formats apart and reading arrays need no TensorFlow."""

import importlib
from typing import TYPE_CHECKING


class _LazyTensorFlow:
    def __getattr__(self, name: str) -> object:
        if name.startswith("_"):  # Tools that inspect a module's globals ask for such names.
            raise AttributeError(name)
        return getattr(importlib.import_module("tensorflow"), name)


if TYPE_CHECKING:
    import tensorflow as tf
else:
    tf = _LazyTensorFlow()
