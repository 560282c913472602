"""How each feature of a `tf.train.Example` is stored, and how it becomes an array."""

import dataclasses
import io
import math
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import numpy as np

from dsource.elements import is_a
from dsource.errors import DsourceError
from dsource.sources.images import DEFAULT_SIZE, opened, resized, starts_like_image, to_pixels
from dsource.spec import Spec, as_specs

_DTYPES = {"bytes_list": "string", "int64_list": "int64", "float_list": "float32"}
_IMAGE_WORDS = ("image", "img", "pixel")


@dataclasses.dataclass(frozen=True)
class Field:
    """`parser` is for `tf.io.parse_example`. Its bytes may hold an image file or an array's raw memory."""

    spec: Spec
    parser: Any
    content: Literal["values", "image", "raw"] = "values"

    def decode(self, values: np.ndarray, key: str) -> np.ndarray:
        """A batch in the form of `spec`, from a parsed one."""
        spec: Any = self.spec
        if self.content == "values":
            return values.astype(spec.dtype, copy=False)
        if self.content == "raw":
            size = math.prod(spec.shape) * spec.dtype.itemsize
            if wrong := set(map(len, values)) - {size}:
                raise DsourceError(f"{key!r} has {wrong.pop():,} bytes, where {spec} takes {size:,}.")
            return np.frombuffer(b"".join(values), spec.dtype).reshape(len(values), *spec.shape).copy()
        images = np.empty((len(values), *spec.shape), np.uint8)
        for place, data in enumerate(values):
            with opened(io.BytesIO(data), f"The image {key!r}") as image:
                images[place] = resized(to_pixels(image, spec.shape[2], spec.shape[:2]), spec.shape[:2])
        return images


def infer_field(key: str, sample: Sequence[Mapping[str, Any]], image_size: tuple[int, int] | None) -> Field:
    """`sample` holds the features of some examples."""
    import tensorflow as tf

    kind, lists = _stored(key, sample)
    dtype, lengths = tf.as_dtype(_DTYPES[kind]), set(map(len, lists))
    if len(lengths) > 1 or lengths == {0}:
        return Field(Spec((None,), dtype), tf.io.FixedLenSequenceFeature((), dtype, allow_missing=True))
    shape = () if lengths == {1} else tuple(lengths)
    parser = tf.io.FixedLenFeature(shape, dtype)
    blobs = [values[0] for values in lists] if kind == "bytes_list" and not shape else []
    if images := list(filter(starts_like_image, blobs)):
        return Field(_image_spec(images, image_size), parser, "image")
    if len(set(map(len, blobs))) == 1 and not all(map(_is_text, blobs)):
        return Field(Spec(_raw_shape(key, len(blobs[0]), sample[0]), "uint8"), parser, "raw")
    return Field(Spec(shape, dtype), parser)


def declared_field(key: str, declared: Any, sample: Sequence[Mapping[str, Any]], image_size: Any) -> Field:
    import tensorflow as tf

    kind, lists = _stored(key, sample)
    if is_a(declared, "tensorflow", "FixedLenFeature"):
        found = infer_field(key, sample, image_size)
        if declared.dtype == tf.string and found.content != "values":
            return dataclasses.replace(found, parser=declared)
        return Field(Spec(declared.shape, declared.dtype), declared)
    if is_a(declared, "tensorflow", "VarLenFeature", "RaggedFeature", "FixedLenSequenceFeature"):
        spec = Spec((None, *getattr(declared, "shape", ())), declared.dtype)
    else:
        spec = Spec(*declared) if isinstance(declared, tuple | list) and len(declared) == 2 else as_specs(declared)
    stored = tf.as_dtype(_DTYPES[kind])
    if kind == "bytes_list" and spec.dtype.kind != "O":
        parser = tf.io.FixedLenFeature((), tf.string)
        if any(values and starts_like_image(values[0]) for values in lists):
            height, width, channels = (*spec.shape, 1, None, None)[:3]
            if len(spec.shape) not in (2, 3) or channels not in (1, 3):
                raise DsourceError(f"{key!r} holds image files. Declare its shape as (height, width, 1 or 3).")
            size = image_size or ((height, width) if height and width else DEFAULT_SIZE)
            return Field(Spec((*size, channels), "uint8"), parser, "image")
        if None in spec.shape:
            raise DsourceError(f"{key!r} holds an array's raw bytes, so its declared shape must give every size.")
        return Field(spec, parser, "raw")
    if None in spec.shape[1:] or (spec.dtype.kind == "O" and kind != "bytes_list"):
        raise DsourceError(f"{key!r} is stored as a flat list of {stored.name}, which cannot be read as {spec}.")
    if spec.shape[:1] == (None,):
        return Field(spec, tf.io.FixedLenSequenceFeature(spec.shape[1:], stored, allow_missing=True))
    return Field(spec, tf.io.FixedLenFeature(spec.shape, stored))


def _stored(key: str, sample: Sequence[Mapping[str, Any]]) -> tuple[str, list[Any]]:
    kinds = [features[key].WhichOneof("kind") for features in sample if key in features]
    kind = next(filter(None, kinds), "float_list")
    return kind, [getattr(features[key], kind).value if key in features else [] for features in sample]


def _image_spec(images: list[bytes], image_size: tuple[int, int] | None) -> Spec:
    sizes, grey = set(), True
    for data in images:
        try:
            with opened(io.BytesIO(data), "") as image:
                sizes.add(image.size[::-1])
                grey = grey and (image.mode in ("1", "L", "LA", "F") or image.mode.startswith("I"))
        except DsourceError:
            continue  # Reading it will name its record.
    return Spec((*(image_size or (sizes.pop() if len(sizes) == 1 else DEFAULT_SIZE)), 1 if grey else 3), "uint8")


def _is_text(data: bytes) -> bool:
    text = data.decode(errors="replace")
    return "\ufffd" not in text and "".join(text.split()).isprintable()


def _raw_shape(key: str, size: int, features: Mapping[str, Any]) -> tuple[int, ...]:
    """An image's, if the example states its height and width, or calls it an image and it can be square."""
    stated = {name.rpartition("/")[2]: feature.int64_list.value for name, feature in features.items()}
    for channels in (1, 3, 4):
        side = math.isqrt(size // channels) if any(word in key.lower() for word in _IMAGE_WORDS) else 0
        height, width = (stated[name][0] if stated.get(name) else side for name in ("height", "width"))
        if height * width * channels == size:
            return height, width, channels
    return (size,)
