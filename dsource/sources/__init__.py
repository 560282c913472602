"""Ready-made sources. Each resolves its files into one `layout`, and then reads by index through `indexed`.

`opening.from_path` takes one `listing` of a path, asks each format what it would read there, and opens the one that
fits. The decisions that formats share are made once: `names` is the vocabulary of splits and features, and `labels`
chooses the label and its task. `tables` holds the formats of rows and columns, and `folders` those with a file for
each example. The rest share `array_files` (NumPy and HDF5), `preparation`, `images` and `records`.
"""

from typing import TYPE_CHECKING

from dsource.lazy import lazy_exports

if TYPE_CHECKING:
    from dsource.sources.arrays import ArraySource
    from dsource.sources.demo import DemoSource
    from dsource.sources.folders.pictures import ImageFolderSource
    from dsource.sources.idx import IdxSource
    from dsource.sources.indexed import for_inspection as for_inspection
    from dsource.sources.layout import Layout as Layout
    from dsource.sources.npz import NpzSource
    from dsource.sources.opening import from_path
    from dsource.sources.tables.source import TableSource
    from dsource.sources.tfds import TfdsSource
    from dsource.sources.tfrecord import TFRecordSource

__all__ = [
    "ArraySource",
    "DemoSource",
    "IdxSource",
    "ImageFolderSource",
    "NpzSource",
    "TFRecordSource",
    "TableSource",
    "TfdsSource",
    "from_path",
]
__getattr__ = lazy_exports(
    __name__,
    {
        "ArraySource": "arrays",
        "DemoSource": "demo",
        "IdxSource": "idx",
        "ImageFolderSource": "folders.pictures",
        "NpzSource": "npz",
        "TFRecordSource": "tfrecord",
        "TableSource": "tables.source",
        "TfdsSource": "tfds",
        "Layout": "layout",
        "for_inspection": "indexed",
        "from_path": "opening",
    },
)
