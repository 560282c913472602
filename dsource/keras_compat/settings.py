"""Keras' global state."""

from __future__ import annotations

import copy
import importlib.util
import inspect
import os
import sys
import traceback
from collections.abc import Callable

from dsource.keras_compat.missing import private_parts


def settings_of_this_thread() -> Callable[[], None]:
    """Return a function that gives another thread this one's dtype policy and other settings."""
    try:
        from keras.src.backend.common.global_state import GLOBAL_STATE_TRACKER
    except ImportError:  # Data can still be read under the default settings.
        return lambda: None

    settings = dict(vars(GLOBAL_STATE_TRACKER))
    for name, value in settings.items():
        if type(value) is list:
            settings[name] = copy.copy(value)
    return lambda: vars(GLOBAL_STATE_TRACKER).update(settings)


@private_parts()
def is_saving_legacy_h5() -> bool:
    from keras.src.backend.common import global_state

    return bool(global_state.get_global_attribute("use_legacy_config"))


def is_loading_legacy_h5() -> bool:
    frames = traceback.walk_stack(inspect.currentframe())
    return any(frame.f_code.co_name.startswith("load_weights_from_hdf5_group") for frame, _ in frames)


def is_tensorflow_wanted(*, even_on_other_backends: bool = False) -> bool:
    """Return False if TensorFlow is absent, or if Keras runs on another backend and nothing has imported it."""
    if "tensorflow" in sys.modules:
        return sys.modules["tensorflow"] is not None
    backend = os.environ.get("KERAS_BACKEND") or "tensorflow"
    if "keras" in sys.modules:
        backend = sys.modules["keras"].backend.backend()
    return (even_on_other_backends or backend == "tensorflow") and importlib.util.find_spec("tensorflow") is not None
