"""Keeping TensorFlow off the GPUs under another backend, where it only reads data but would take their memory."""

import contextlib
import json
import os
import sys
from pathlib import Path

import wrapt


def keep_tensorflow_off_gpus() -> None:
    """Hide the GPUs from TensorFlow, now or once it is imported, unless it is Keras' backend. This imports neither."""
    # A script may choose its backend before it imports either of the two, or between them.
    for name in ("tensorflow", "keras"):
        if sys.modules.get(name, True) is not None:
            wrapt.register_post_import_hook(_hide_gpus, name)


def _hide_gpus(_imported: object) -> None:
    config = getattr(sys.modules.get("tensorflow"), "config", None)
    if config is not None and _backend() != "tensorflow":
        # Once TensorFlow has run something, its devices can no longer change.
        with contextlib.suppress(RuntimeError):
            config.set_visible_devices([], "GPU")


def _backend() -> str:
    """Return the backend that Keras has, or else the one that it would choose."""
    config = getattr(sys.modules.get("keras"), "config", None)
    if hasattr(config, "backend"):
        return sys.modules["keras"].config.backend()
    if os.environ.get("KERAS_BACKEND"):
        return os.environ["KERAS_BACKEND"]
    try:
        settings = Path(os.environ.get("KERAS_HOME", "~/.keras"), "keras.json").expanduser()
        return json.loads(settings.read_bytes())["backend"]
    except (OSError, ValueError, LookupError, RuntimeError):
        return "tensorflow"
