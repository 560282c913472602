"""Ready-made sources."""

from typing import TYPE_CHECKING

from dsource.lazy import lazy_exports

if TYPE_CHECKING:
    from dsource.sources.arrays import ArraySource
    from dsource.sources.demo import DemoSource
    from dsource.sources.idx import IdxSource

__all__ = ["ArraySource", "DemoSource", "IdxSource"]
__getattr__ = lazy_exports(__name__, {"ArraySource": "arrays", "DemoSource": "demo", "IdxSource": "idx"})
