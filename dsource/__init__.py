"""Data sources for Keras models: specs, dummy inputs and visualization."""

from typing import TYPE_CHECKING

from dsource.errors import DsourceError, MissingModeError
from dsource.lazy import lazy_exports

if TYPE_CHECKING:
    from dsource.dummy import dummy_inputs
    from dsource.modes import Mode
    from dsource.source import DataSource
    from dsource.spec import Spec

__version__ = "0.1.0"
__all__ = ["DataSource", "DsourceError", "MissingModeError", "Mode", "Spec", "dummy_inputs"]
__getattr__ = lazy_exports(__name__, {"DataSource": "source", "Mode": "modes", "Spec": "spec", "dummy_inputs": "dummy"})
