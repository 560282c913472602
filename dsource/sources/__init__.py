"""Ready-made sources."""

from typing import TYPE_CHECKING

from dsource.lazy import lazy_exports

if TYPE_CHECKING:
    from dsource.sources.arrays import ArraySource

__all__ = ["ArraySource"]
__getattr__ = lazy_exports(__name__, {"ArraySource": "arrays"})
