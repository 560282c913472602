"""Replacing one method of a layer for a while, and leaving the layer as it was."""

import contextlib
import functools
from collections.abc import Callable, Iterator

import keras

from dsource.nest import Element


@contextlib.contextmanager
def standing_in(layer: keras.Layer, method: str, replacement: Callable[..., Element]) -> Iterator[None]:
    """Inside the block, a call of the method goes to `replacement(layer, the method, *arguments)`."""
    attributes = vars(layer)
    own = attributes.get(method)
    attributes[method] = functools.partial(replacement, layer, getattr(layer, method))
    try:
        yield
    finally:
        del attributes[method]
        if own is not None:
            attributes[method] = own
