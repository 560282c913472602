"""How each feature of a `tf.train.Example` is stored, and how it becomes an array."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Literal

import numpy as np

from dsource.errors import DsourceError
from dsource.nest import Element, Specs
from dsource.sources.images import DEFAULT_SIZE, Decoding, starts_like_image
from dsource.sources.lazy_tf import tf
from dsource.sources.summary import Summary
from dsource.spec import Spec, as_specs

_DTYPES = {"bytes_list": "string", "int64_list": "int64", "float_list": "float32"}
_IMAGE_WORDS = ("image", "img", "pixel")

Example = Mapping[str, "tf.train.Feature"]


@dataclasses.dataclass(frozen=True)
class Field:
    """`parser` is for `tf.io.parse_example`. Its bytes may hold an image file or an array's raw memory."""

    spec: Spec
    parser: object
    content: Literal["values", "image", "raw"] = "values"
    decoding: Decoding | None = None  # for image files

    def decode(self, values: np.ndarray, key: str) -> np.ndarray:
        """Turn a parsed batch into the form of `spec`."""
        spec: Specs = self.spec  # Images and raw arrays have every size.
        if self.content == "values":
            return values.astype(spec.dtype, copy=False)
        if self.decoding:
            return self.decoding.decode_all(list(values), lambda _: f"The image {key!r}")
        size = math.prod(spec.shape) * spec.dtype.itemsize
        wrong = set(map(len, values)) - {size}
        if wrong:
            raise DsourceError(f"{key!r} has {wrong.pop():,} bytes, where {spec} takes {size:,}.")
        return np.frombuffer(b"".join(values), spec.dtype).reshape(len(values), *spec.shape).copy()


def infer_field(key: str, sample: Sequence[Example], decoding: Decoding, summary: Summary) -> Field:
    """Work out how to read a feature from a sample of the examples."""
    kind, lists = _stored(key, sample)
    dtype, lengths = tf.as_dtype(_DTYPES[kind]), set(map(len, lists))
    if len(lengths) > 1 or lengths == {0}:
        return Field(Spec((None,), dtype), tf.io.FixedLenSequenceFeature((), dtype, allow_missing=True))
    if lengths != {1}:
        return Field(Spec(tuple(lengths), dtype), tf.io.FixedLenFeature(tuple(lengths), dtype))
    parser = tf.io.FixedLenFeature((), dtype)
    if kind == "bytes_list":
        blobs = [values[0] for values in lists]
        images = list(filter(starts_like_image, blobs))
        if images:
            decoding = decoding.fitted(images, summary)
            return Field(decoding.spec, parser, "image", decoding)
        if len(set(map(len, blobs))) == 1 and not all(map(_is_text, blobs)):
            return Field(Spec(_raw_shape(key, len(blobs[0]), sample[0]), "uint8"), parser, "raw")
    return Field(Spec((), dtype), parser)


def declared_field(key: str, declared: Specs, sample: Sequence[Example], decoding: Decoding, summary: Summary) -> Field:
    """Work out how to read a feature as a Spec, a `(shape, dtype)` pair or one of `tf.io`'s classes declares it."""
    kind, lists = _stored(key, sample)
    if isinstance(declared, tf.io.FixedLenFeature):
        found = infer_field(key, sample, decoding, summary)
        if declared.dtype == tf.string and found.content != "values":
            return dataclasses.replace(found, parser=declared)
        return Field(Spec(declared.shape, declared.dtype), declared)
    if isinstance(declared, tf.io.VarLenFeature | tf.io.RaggedFeature | tf.io.FixedLenSequenceFeature):
        spec = Spec((None, *getattr(declared, "shape", ())), declared.dtype)
    elif isinstance(declared, tuple | list) and len(declared) == 2:
        spec = Spec(*declared)
    else:
        spec = as_specs(declared)
    stored = tf.as_dtype(_DTYPES[kind])
    if kind == "bytes_list" and spec.dtype.kind != "O":
        return _declared_in_bytes(key, spec, [values[0] for values in lists if values], decoding, summary)
    if None in spec.shape[1:] or (spec.dtype.kind == "O" and kind != "bytes_list"):
        raise DsourceError(f"{key!r} is stored as a flat list of {stored.name}, which cannot be read as {spec}.")
    if spec.shape[:1] == (None,):
        return Field(spec, tf.io.FixedLenSequenceFeature(spec.shape[1:], stored, allow_missing=True))
    return Field(spec, tf.io.FixedLenFeature(spec.shape, stored))


def _declared_in_bytes(key: str, spec: Spec, blobs: list[bytes], decoding: Decoding, summary: Summary) -> Field:
    """Return the field for numbers that are stored as image files, or as an array's raw bytes."""
    parser = tf.io.FixedLenFeature((), tf.string)
    if not any(map(starts_like_image, blobs)):
        if None in spec.shape:
            raise DsourceError(f"{key!r} holds an array's raw bytes, so its declared shape must give every size.")
        return Field(spec, parser, "raw")
    height, width, channels = (*spec.shape, 1, None, None)[:3]
    if len(spec.shape) not in (2, 3) or channels not in (1, 3):
        raise DsourceError(f"{key!r} holds image files. Declare its shape as (height, width, 1 or 3).")
    size = decoding.size or ((height, width) if height and width else DEFAULT_SIZE)
    decoding = Decoding(size, channels, decoding.bit_depth).fitted(blobs, summary)
    return Field(decoding.spec, parser, "image", decoding)


def _stored(key: str, sample: Sequence[Example]) -> tuple[str, list[Element]]:
    """Return the kind of list that holds the feature, and each example's list."""
    kinds = [features[key].WhichOneof("kind") for features in sample if key in features]
    kind = next(filter(None, kinds), "float_list")
    return kind, [getattr(features[key], kind).value if key in features else [] for features in sample]


def _is_text(data: bytes) -> bool:
    text = data.decode(errors="replace")
    return "\ufffd" not in text and "".join(text.split()).isprintable()


def _raw_shape(key: str, size: int, example: Example) -> tuple[int, ...]:
    """Return an image's shape if the example states its sides, or the key names an image and it can be square."""
    stated = {name.rpartition("/")[2]: feature.int64_list.value for name, feature in example.items()}
    for channels in (1, 3, 4):
        side = 0
        if any(word in key.lower() for word in _IMAGE_WORDS):
            side = math.isqrt(size // channels)
        height, width = (stated.get("height") or [side])[0], (stated.get("width") or [side])[0]
        if height * width * channels == size:
            return height, width, channels
    return (size,)
