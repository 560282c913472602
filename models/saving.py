"""Opening .keras files that may hold dsource's own classes."""

import json
import os
import re
import zipfile
from pathlib import Path
from typing import TYPE_CHECKING

import dsource.models
from dsource.errors import DsourceError
from dsource.explain import summary

if TYPE_CHECKING:
    import keras


def saved_config(path: str | os.PathLike[str]) -> dict[str, object]:
    """Return the config of the outermost model in a .keras file, without loading it."""
    with zipfile.ZipFile(path) as archive:
        if "config.json" not in archive.namelist():
            return {}
        return json.loads(archive.read("config.json")).get("config", {})


def load_saved(path: str | os.PathLike[str], *, compile: bool = True) -> "keras.Model":
    """Return the model in a .keras file, or raise a `DsourceError` that says why it cannot be loaded."""
    import keras

    if not Path(path).is_file():
        raise DsourceError(f"The model file {path} does not exist.")
    try:
        with zipfile.ZipFile(path) as archive:
            config = archive.read("config.json").decode()
    except (zipfile.BadZipFile, KeyError, UnicodeDecodeError):
        raise DsourceError(f"{path} is not a whole .keras file. Save it again with model.save().") from None
    # Keras finds a class only once its module has been imported, and these are exported lazily.
    for name in set(re.findall(r'"dsource>(\w+)"', config)):
        getattr(dsource.models, name, None)
    try:
        return keras.saving.load_model(path, compile=compile)
    except Exception as error:
        raise DsourceError(
            f"Cannot load {path}: {summary(error)}\n"
            "If it has custom layers, losses or Lambdas, load it in a function and pass file.py:name."
        ) from error
