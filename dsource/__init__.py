"""Data sources for Keras models: specs, dummy inputs and visualization."""

import importlib
from typing import TYPE_CHECKING

from dsource.errors import DsourceError, MissingModeError
from dsource.lazy import lazy_exports

if TYPE_CHECKING:
    from dsource.dummy import dummy_inputs
    from dsource.modes import Mode
    from dsource.source import DataSource
    from dsource.spec import Spec

__version__ = "0.2.0"
__all__ = ["DataSource", "DsourceError", "MissingModeError", "Mode", "Spec", "dummy_inputs"]
__getattr__ = lazy_exports(__name__, {"DataSource": "source", "Mode": "modes", "Spec": "spec", "dummy_inputs": "dummy"})


def load_ipython_extension(shell: object) -> None:
    """Add `%%dsource` to IPython, which calls this for `%load_ext dsource`."""
    # By name, since the command line is a layer above this one.
    importlib.import_module("dsource.cli.magic").load(shell)


def unload_ipython_extension(shell: object) -> None:
    importlib.import_module("dsource.cli.magic").unload()
