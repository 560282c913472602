"""Ready-made sources, one module for each format, all read by index through `indexed`. `detect` picks one for a path.

They share `layout` (files, splits and keys), `prepare` (features and labels), `images` and `records`.
"""

from typing import TYPE_CHECKING

from dsource.lazy import lazy_exports

if TYPE_CHECKING:
    from dsource.sources.arrays import ArraySource
    from dsource.sources.demo import DemoSource
    from dsource.sources.idx import IdxSource
    from dsource.sources.image_folder import ImageFolderSource
    from dsource.sources.npz import NpzSource
    from dsource.sources.tfds import TfdsSource
    from dsource.sources.tfrecord import TFRecordSource

__all__ = ["ArraySource", "DemoSource", "IdxSource", "ImageFolderSource", "NpzSource", "TFRecordSource", "TfdsSource"]
__getattr__ = lazy_exports(
    __name__,
    {
        "ArraySource": "arrays",
        "DemoSource": "demo",
        "IdxSource": "idx",
        "ImageFolderSource": "image_folder",
        "NpzSource": "npz",
        "TFRecordSource": "tfrecord",
        "TfdsSource": "tfds",
    },
)
