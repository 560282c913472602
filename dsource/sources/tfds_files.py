"""Finding a prepared tensorflow-datasets data set, and reading its records by index."""

import difflib
import os
import re
import threading
from pathlib import Path
from typing import Any

import numpy as np

from dsource.errors import DsourceError
from dsource.explain import summary
from dsource.sources.records import RecordFiles

_NAME = re.compile(r"(?P<name>[A-Za-z]\w*)(/[\w.+-]+)?(:(\d+|\*)(\.(\d+|\*)){2})?")
_OPEN_FILES, _STREAM_BUFFER = 16, 10_000


def is_prepared_folder(path: Path) -> bool:
    return (path / "dataset_info.json").is_file() and (path / "features.json").is_file()


def prepared_builder(name: str | os.PathLike[str], data_dir: str | os.PathLike[str] | None, download: bool) -> Any:
    """A data set that is already prepared is opened from its files, with no use of the network."""
    import tensorflow_datasets as tfds
    from tensorflow_datasets.core.read_only_builder import builder_from_files

    if is_prepared_folder(Path(name)):
        return tfds.builder_from_directory(os.fspath(Path(name).absolute()))
    name = os.fspath(name)
    if not (match := _NAME.fullmatch(name)):
        raise DsourceError(
            f"{name!r} is not the name of a data set. Write NAME[/CONFIG][:VERSION], such as mnist:3.0.1."
        )
    folder = os.fspath(data_dir or os.environ.get("TFDS_DATA_DIR") or "~/tensorflow_datasets")
    if "://" in folder:
        raise DsourceError(f"data_dir must be a local folder. For {folder}, give a function that calls tfds.load.")
    folder = os.fspath(Path(folder).expanduser().absolute())
    try:
        return builder_from_files(name, data_dir=folder)
    except tfds.core.DatasetNotFoundError:
        pass
    known = tfds.list_builders(with_community_datasets=False)
    if match["name"] not in known:
        prepared = [file.parent.relative_to(folder) for file in Path(folder, match["name"]).rglob("dataset_info.json")]
        close = [f"{path.parent}:{path.name}" for path in prepared] or difflib.get_close_matches(name, known, 1)
        hint = f"Did you mean {' or '.join(close[:5])}?" if close else "Check the name, or pass --set data_dir=FOLDER."
        raise DsourceError(f"tensorflow-datasets has no data set {name!r}, and none is prepared in {folder}. {hint}")
    if not download:
        raise DsourceError(f"{name} is not prepared in {folder}. Allow the download, or pass --set data_dir=FOLDER.")
    try:
        builder = tfds.builder(name, data_dir=folder)
        builder.download_and_prepare()
    # Each data set brings its own downloads and parsers.
    except Exception as error:
        raise DsourceError(f"Could not download and prepare {name} in {folder}. {summary(error)}") from error
    return builder


class SplitRecords:
    """The serialized examples of a split or a slice. Its files are indexed when they are first needed."""

    def __init__(self, builder: Any, split: str) -> None:
        try:
            self._parts = builder.info.splits[split].file_instructions
        except (KeyError, ValueError, AssertionError):
            raise DsourceError(
                f"{builder.name} has no split {split!r}. It has: {', '.join(builder.info.splits)}. A slice is written "
                "like train[:90%]."
            ) from None
        if not len(self):
            raise DsourceError(f"The split {split!r} of {builder.name} is empty. Choose a larger one.")
        self._builder, self._split = builder, split
        self._lock = threading.Lock()
        self._reader: Any = None

    def __len__(self) -> int:
        return sum(part.take for part in self._parts)

    def open(self) -> None:
        import tensorflow_datasets as tfds

        with self._lock:
            if self._reader is not None:
                return
            if self._builder.info.file_format in (None, tfds.core.FileFormat.TFRECORD):
                self._reader = self._index_tfrecords()
            else:
                raw = tfds.decode.DeserializeMethod.RAW_BYTES
                source = self._builder.as_data_source(self._split, deserialize_method=raw)
                self._reader = lambda rows: [source[row] for row in rows.tolist()]

    def read(self, rows: np.ndarray) -> list[bytes]:
        self.open()
        return self._reader(rows)

    def streamed(self, shuffle: bool, seed: int | None) -> Any:
        """A Dataset of the records, read in TensorFlow alone and so from one end of each file to the other."""
        import tensorflow as tf

        if self._builder.info.file_format.value != "tfrecord":
            raise DsourceError(f"Workers can read only TFRecord files. Prepare {self._builder.name} in that format.")

        @tf.autograph.experimental.do_not_convert
        def read_part(file: Any, bounds: Any) -> Any:
            return tf.data.TFRecordDataset(file).skip(bounds[0]).take(bounds[1])

        bounds = np.array([(part.skip, part.take) for part in self._parts], np.int64)
        parts = tf.data.Dataset.from_tensor_slices(([part.filename for part in self._parts], bounds))
        if shuffle and len(bounds) > _OPEN_FILES:
            parts = parts.shuffle(len(bounds), seed=seed)
        records = parts.interleave(read_part, cycle_length=_OPEN_FILES if shuffle else 1)
        records = records.apply(tf.data.experimental.assert_cardinality(len(self)))
        return records.shuffle(_STREAM_BUFFER, seed=seed) if shuffle else records

    def _index_tfrecords(self) -> Any:
        paths = [Path(part.filename) for part in self._parts]
        if missing := [path for path in paths if not path.is_file()]:
            raise DsourceError(f"{missing[0]} is missing. Delete its folder, and prepare the data set again.")
        files = RecordFiles(paths)
        for part, count in zip(self._parts, np.diff(files.starts), strict=True):
            if count != part.examples_in_shard:
                raise DsourceError(
                    f"{part.filename} holds {count} examples where {part.examples_in_shard} were written. Delete its "
                    "folder, and prepare the data set again."
                )
        chosen = np.concatenate(
            [start + part.skip + np.arange(part.take) for start, part in zip(files.starts, self._parts, strict=False)]
        )
        return lambda rows: files.read(chosen[rows])
