"""Data sources for Keras models: specs, dummy inputs and visualization."""

from dsource.errors import DsourceError

__version__ = "0.1.0"
__all__ = ["DsourceError"]
