"""TFRecord shards of `tf.train.Example`s."""

import dataclasses
import glob
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from dsource import elements, nest
from dsource.errors import DsourceError
from dsource.explain import summary
from dsource.modes import Mode
from dsource.sources.files import children, existing, split_in
from dsource.sources.indexed import IndexedSource, split_named
from dsource.sources.keys import choose_keys, select
from dsource.sources.prepare import Preparation, checked_image_size, class_spec, is_image
from dsource.sources.record_fields import Field, declared_field, infer_field
from dsource.sources.records import RecordFiles, starts_like_records
from dsource.spec import Spec

_NAME = re.compile(r".*(\.(tf_?records?|tfrec|records?)(-\d+-of-\d+)?|-\d{4,}-of-\d{4,})(\.(gz|gzip|zlib|z+))?", re.I)
_SAMPLE, _SAMPLE_BYTES = 512, 2**26
# Classes are found by reading every label, which past this size would take too long.
_MAX_BYTES_FOR_CLASSES = 2**31


class TFRecordSource(IndexedSource):
    """TFRecord files of Examples: plain, gzip or zlib. Names that hold train, val or test choose the split.

    Args:
        path: A file, a folder, a pattern or a list of files.
        features: The keys to read, each with a Spec, a `(shape, dtype)` pair or one of `tf.io`'s feature classes.
            By default they are inferred from a sample.
        feature_key: One key, or a list for a dict of features.
        image_size: By default the images' own size, or 256×256 if it varies.
    """

    _missing_hint = "The modes read files or folders with train, val or test in their names."

    def __init__(
        self,
        path: str | os.PathLike[str] | Sequence[str | os.PathLike[str]],
        *,
        features: Mapping[str, Any] | None = None,
        feature_key: str | Sequence[str] | None = None,
        label_key: str | None = None,
        class_names: Sequence[str] | None = None,
        image_size: int | tuple[int, int] | None = None,
        rescale: bool = True,
        one_hot: bool = False,
        shuffle: bool = True,
        seed: int | None = None,
    ) -> None:
        size = checked_image_size(image_size)
        indexed = {split: RecordFiles(files) for split, files in _find_splits(path).items()}
        self._records = {split: records for split, records in indexed.items() if len(records)}
        if not self._records:
            raise DsourceError(f"The data set is empty: {path} holds no records. Was the writer closed?")
        super().__init__({split: len(records) for split, records in self._records.items()}, shuffle=shuffle, seed=seed)

        samples = {split: _sample(records) for split, records in self._records.items()}
        sample = [example for examples in samples.values() for example in examples]
        stored = sorted({key for example in sample for key in example})
        if missing := [key for key in features or () if key not in stored]:
            raise DsourceError(f"The records in {path} have no {missing[0]!r}. They have: {', '.join(stored[:30])}.")
        if features is None:
            fields = {key: infer_field(key, sample, size) for key in stored}
        else:
            fields = {key: declared_field(key, declared, sample, size) for key, declared in features.items()}
        images = [key for key, field in fields.items() if is_image(field.spec)]
        self._keys = keys = choose_keys(list(fields), feature_key, label_key, str(path), images)
        wanted = [keys.features] if isinstance(keys.features, str) else keys.features
        if keys.label and len(samples) > 1 and "test" in samples and not any(keys.label in e for e in samples["test"]):
            self._records["unlabeled"], self._lengths["unlabeled"] = (
                self._records.pop("test"),
                self._lengths.pop("test"),
            )
            if features is None:
                fields[keys.label] = infer_field(keys.label, [e for e in sample if keys.label in e], size)
        self._fields = {key: field for key, field in fields.items() if key in (*wanted, keys.label)}

        self._stored = select({key: field.spec for key, field in self._fields.items()}, keys.features)
        # Image files are resized as they are decoded, and raw ones afterwards.
        raw = any(field.content != "image" for key, field in self._fields.items() if key in images)
        self._preparation = Preparation(size if raw else None, rescale, one_hot=one_hot)
        self._numbers: dict[bytes, int] = {}
        self._label = None if keys.label is None else self._label_spec(keys.label, class_names)
        self.example_spec = elements.pack(
            nest.map_structure(self._preparation.feature_spec, self._stored),
            nest.map_structure(self._preparation.label_spec, self._label),
        )

    def get_example_ids(self, mode: Mode | str) -> Sequence[str]:
        records = self._records[self._split(mode)]
        return [records.name(row) for row in range(len(records))]

    def _spec_of(self, split: str) -> Any:
        return elements.unpack(self.example_spec)[0] if split == "unlabeled" else self.example_spec

    def _read(self, split: str, rows: np.ndarray) -> Any:
        label = None if split == "unlabeled" else self._keys.label
        fields = {key: field for key, field in self._fields.items() if label or key != self._keys.label}
        values = _decode(self._records[split], rows, fields)
        features = nest.map_structure(self._preparation.feature, select(values, self._keys.features), self._stored)
        if label is None or self._label is None:
            return features
        labels = values[label]
        if self._numbers:
            if unknown := [row for row, text in zip(rows, labels, strict=True) if text not in self._numbers]:
                raise DsourceError(f"{self._records[split].name(unknown[0])} has a label that is not in class_names.")
            labels = np.array([self._numbers[text] for text in labels], np.int64)
        return features, self._preparation.label(labels, self._label)

    def _label_spec(self, key: str, class_names: Sequence[str] | None) -> Spec:
        field = self._fields[key]
        spec, is_text = field.spec, field.spec.dtype.kind == "O" and not field.spec.shape
        class_names = class_names or spec.class_names
        labeled = [records for split, records in self._records.items() if split != "unlabeled"]
        findable = not spec.shape and spec.dtype.kind != "f" and spec.value_range is None
        if class_names is None and findable and sum(r.total_bytes for r in labeled) <= _MAX_BYTES_FOR_CLASSES:
            chunks = [(r, rows) for r in labeled for rows in _chunks(r)]
            labels = [np.unique(_decode(records, rows, {key: field})[key]) for records, rows in chunks]
            if not is_text:
                return class_spec(spec, labels, None)
            self._numbers = {text: number for number, text in enumerate(np.unique(np.concatenate(labels)))}
            class_names = [text.decode(errors="replace") for text in self._numbers]
        elif class_names is not None and is_text:
            self._numbers = {str(name).encode(): number for number, name in enumerate(class_names)}
        return dataclasses.replace(spec, dtype="int64" if self._numbers else spec.dtype, class_names=class_names)  # type: ignore[arg-type]


def is_record_file(path: Path) -> bool:
    return path.is_file() and (_NAME.fullmatch(path.name) is not None or starts_like_records(path))


def record_files_in(folder: Path) -> list[tuple[str | None, Path]]:
    """Each file with its split, from the folder itself or from its train, val and test folders."""
    found = [(split_in(file.name), file) for file in children(folder) if is_record_file(file)]
    for inner in children(folder):
        if inner.is_dir() and (split := split_named(inner.name)):
            found += [(split, file) for file in children(inner) if is_record_file(file)]
    return found


def _find_splits(path: Any) -> dict[str, list[Path]]:
    if isinstance(path, list | tuple):
        found = [(split_in(file.name), file) for file in map(existing, path)]
    elif not Path(path).expanduser().exists() and (matches := sorted(glob.glob(os.fspath(path)))):  # noqa: PTH207
        return _find_splits(matches)
    else:
        found = record_files_in(existing(path)) if existing(path).is_dir() else [(None, existing(path))]
    if not found:
        raise DsourceError(f"Found no TFRecord files in {path}. Check the path.")
    splits: dict[str, list[Path]] = {}
    for split, file in found:
        splits.setdefault(split or "train", []).append(file)
    # Files of one split alone were chosen to be read, whatever their names.
    return splits if len(splits) > 1 else {"train": next(iter(splits.values()))}


def _chunks(records: RecordFiles) -> list[np.ndarray]:
    count = max(1, len(records) // 4096, records.total_bytes // _SAMPLE_BYTES)
    return np.array_split(np.arange(len(records)), min(count, len(records)))


def _sample(records: RecordFiles) -> list[Mapping[str, Any]]:
    import tensorflow as tf
    from google.protobuf.message import DecodeError

    count = max(2, min(_SAMPLE, _SAMPLE_BYTES * len(records) // (records.total_bytes + 1)))
    # At random, since evenly spaced records could all fall on one phase of a pattern.
    rows = np.sort(np.random.default_rng(0).choice(len(records), min(count, len(records)), replace=False))
    sample = []
    for row, record in zip(rows, records.read(rows), strict=True):
        try:
            sample.append(tf.train.Example.FromString(record).features.feature)
        except DecodeError:
            raise DsourceError(f"{records.name(row)} is not a tf.train.Example. Only those can be read.") from None
    return sample


def _decode(records: RecordFiles, rows: np.ndarray, fields: Mapping[str, Field]) -> dict[str, np.ndarray]:
    import tensorflow as tf

    serialized = records.read(rows)
    try:
        parsed = tf.io.parse_example(tf.constant(serialized, tf.string), {key: f.parser for key, f in fields.items()})
        return {key: field.decode(parsed[key].numpy(), key) for key, field in fields.items()}
    except (tf.errors.InvalidArgumentError, DsourceError) as error:
        if len(rows) == 1:
            raise DsourceError(
                f"{records.name(rows[0])} cannot be read: {summary(error)}\nIf the record is sound, declare `features`."
            ) from None
        for row in rows[:, None]:
            _decode(records, row, fields)
        raise
