"""Appending examples to a split's files, in a way that can be taken up again after any interruption."""

import dataclasses
import math
import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, Literal, get_args

import numpy as np
import pydantic

from dsource import elements, nest
from dsource.errors import DsourceError
from dsource.infer import IMAGE_CHANNELS
from dsource.nest import Batch, Element, KeyPath, Specs
from dsource.spec import Spec, as_dtype
from dsource.store.format import Leaf, Scaling, Split, in_structure, scaled, structure_of

# An .npy header is written last, when the length is known, into this much room at the start of the file.
_HEADER_BYTES = 256
_VALUES_AT_ONCE, _VALUES_IN_CACHE = 2**22, 2**15
_LEAST_SIDE = 4


class LeafState(pydantic.BaseModel):
    """How far one array has been written.

    Attributes:
        shape: That of the examples so far, with None for a size that has varied.
        as_bytes: Whether it is stored as uint8, which `scaling` turns back.
        is_rounded: Whether it is a decoded picture, whose values between two bytes are rounded to the nearer.
        comes_as_bytes: Whether it is appended as the bytes that are stored.
    """

    name: str
    dtype: str
    shape: tuple[int | None, ...]
    values: int = 0
    as_bytes: bool = False
    scaling: Scaling = ""
    is_rounded: bool = False
    comes_as_bytes: bool = False

    @property
    def stored_dtype(self) -> np.dtype:
        return np.dtype(np.uint8) if self.as_bytes or self.dtype == "object" else as_dtype(self.dtype)


Pixels = Literal["unknown", "decoded", "unscaled"]
"""What is known of the features. Decoded pictures come from files of 8-bit pixels, and may be rounded to bytes again.
Unscaled ones come as those bytes, and stand for float32 from 0 to 1."""


class SplitState(pydantic.BaseModel):
    length: int = 0
    structure: Any = None
    leaves: list[LeafState] = []


class SplitWriter:
    """Appends to the files in `folder`, after cutting off whatever was written since `state` was saved."""

    def __init__(self, folder: Path, state: SplitState, pixels: Pixels = "unknown") -> None:
        self.state, self._folder, self._pixels = state, folder, pixels
        folder.mkdir(parents=True, exist_ok=True)
        self._writers = [_LeafWriter(folder, leaf, state.length) for leaf in state.leaves]

    @property
    def size(self) -> int:
        return sum(leaf.values * leaf.stored_dtype.itemsize for leaf in self.state.leaves)

    def append(self, batch: Batch) -> None:
        """Add a NumPy batch. If that fails, `state` is as it was before."""
        structure = self.state.structure if self._writers else structure_of(batch)
        if self._writers:  # This refuses another structure.
            nest.map_structure(lambda *_: None, in_structure(structure, self.state.leaves), batch)
        arrays = [_checked(array, path) for path, array in nest.flatten_with_paths(batch)]
        if not self._writers:
            self._start(batch)
        encoded = [writer.encoded(array) for writer, array in zip(self._writers, arrays, strict=True)]
        grown = [writer.write(*parts) for writer, parts in zip(self._writers, encoded, strict=True)]
        self.state = SplitState(length=self.state.length + len(arrays[0]), structure=structure, leaves=grown)
        for writer, leaf in zip(self._writers, grown, strict=True):
            writer.state = leaf

    def synced_state(self) -> SplitState:
        """Return the state, once all that it counts is on the disk."""
        for writer in self._writers:
            writer.sync()
        return self.state

    def finish(self, specs: Specs, ids: Sequence[str] | None) -> Split:
        """Complete the files. `specs` are those declared for one example, if any."""
        declared = nest.flatten(specs)
        if len(declared) != len(self._writers):
            declared = [None] * len(self._writers)
        leaves = [writer.finish(self.state.length, spec) for writer, spec in zip(self._writers, declared, strict=True)]
        split = Split(length=self.state.length, structure=self.state.structure, leaves=leaves)
        if ids is not None and len(ids) == split.length:
            writer = _LeafWriter(self._folder, LeafState(name="ids", dtype="object", shape=()), 0)
            for start in range(0, len(ids), 2**16):
                writer.state = writer.write(*writer.encoded(np.array(list(ids[start : start + 2**16]), object)))
            split.ids = writer.finish(split.length, None)
        return split

    def _start(self, batch: Batch) -> None:
        for role, part in zip(("features", "labels", "weights"), elements.unpack(batch), strict=True):
            for path, array in nest.flatten_with_paths(part):
                name = "-".join([role, *(re.sub(r"\W", "_", str(key), flags=re.ASCII)[:40] for key in path)])
                if any(writer.state.name.lower() == name.lower() for writer in self._writers):
                    name += f"-{len(self._writers)}"
                state = _first_state(name, _checked(array, path), self._pixels if role == "features" else "unknown")
                self._writers.append(_LeafWriter(self._folder, state, 0))


class _LeafWriter:
    def __init__(self, folder: Path, state: LeafState, length: int) -> None:
        self.state, self._folder = state, folder
        self._rank = len(state.shape) + (state.dtype == "object")
        self._shapes = folder / f"{state.name}.shapes.npy"
        for path, size in (
            (self._path, state.values * state.stored_dtype.itemsize),
            (self._shapes, 8 * self._rank * length),
        ):
            path.touch()
            if size and path.stat().st_size < _HEADER_BYTES + size:
                raise DsourceError(f"{path} has been cut off since it was written. Delete its draft folder.")
            os.truncate(path, _HEADER_BYTES + size)

    @property
    def _path(self) -> Path:
        """Bytes and their widened form have different names, so that a saved state always finds its own."""
        return self._folder / f"{self.state.name}{'-uint8' * self.state.as_bytes}.npy"

    def encoded(self, array: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the values to store for a batch, and the shape of each example."""
        state = self.state
        if array.ndim - 1 != len(state.shape) or not np.can_cast(array.dtype, as_dtype(state.dtype)):
            raise DsourceError(
                f"The {state.name} are {len(state.shape)}-dimensional {state.dtype} in one example, and "
                f"{array.ndim - 1}-dimensional {array.dtype} in another. Give all the same dtype and dimensions."
            )
        if state.dtype == "object":
            texts = [text if isinstance(text, bytes) else text.encode(errors="surrogateescape") for text in array]
            return np.frombuffer(b"".join(texts), np.uint8), np.array([[len(text)] for text in texts], np.int64)
        shapes = np.tile(np.array(array.shape[1:], np.int64), (len(array), 1))
        if state.comes_as_bytes:
            return array, shapes
        if state.as_bytes:
            pixels = _as_bytes(array, state.scaling, is_rounded=state.is_rounded)
            if pixels is not None:
                return pixels, shapes
            self._widen()
        return array.astype(self.state.stored_dtype, copy=False), shapes

    def write(self, values: np.ndarray, shapes: np.ndarray) -> LeafState:
        """Append to the files, and return the state that counts this too."""
        _append(self._path, [values])
        _append(self._shapes, [shapes])
        sizes = zip(self.state.shape, shapes[0].tolist(), strict=False)
        shape = tuple(old if old == new else None for old, new in sizes)
        return self.state.model_copy(update={"shape": shape, "values": self.state.values + values.size})

    def sync(self) -> None:
        for path in self._path, self._shapes:
            with path.open("ab") as file:
                os.fsync(file.fileno())

    def finish(self, length: int, declared: Spec | None) -> Leaf:
        state = self.state
        is_flat = None in state.shape or state.dtype == "object"
        _write_header(self._path, state.stored_dtype, (state.values,) if is_flat else (length, *state.shape))
        _write_header(self._shapes, np.dtype(np.int64), (length, self._rank))
        self.sync()
        spec = Spec(state.shape, state.dtype)
        if declared is not None and len(declared.shape) == len(spec.shape):
            spec = dataclasses.replace(declared, shape=spec.shape, dtype=spec.dtype)
        files = {"file": self._path.name, "shapes": self._shapes.name if is_flat else None}
        return Leaf.model_validate(vars(spec) | files | {"dtype": state.dtype, "scaling": state.scaling})

    def _widen(self) -> None:
        """Write the bytes so far again as what they stood for, since a later example has values between them."""
        narrow, old = self._path, self.state
        self.state = old.model_copy(update={"as_bytes": False, "scaling": "", "is_rounded": False})
        self._path.write_bytes(bytes(_HEADER_BYTES))
        with narrow.open("rb") as file:
            file.seek(_HEADER_BYTES)
            parts = (np.frombuffer(part, np.uint8) for part in iter(lambda: file.read(_VALUES_AT_ONCE), b""))
            _append(self._path, (scaled(part, old.scaling, as_dtype(old.dtype)) for part in parts))


def _checked(array: Element, path: KeyPath) -> np.ndarray:
    if isinstance(array, np.ndarray) and array.dtype.kind in "SUT":
        array = array.astype(object)
    is_plain = isinstance(array, np.ndarray) and array.dtype.kind != "O"
    if not is_plain and not (np.ndim(array) == 1 and all(isinstance(text, str | bytes) for text in array)):
        raise DsourceError(
            f"A store holds dense arrays and single texts, and the part {list(path)} of an example is neither. Make "
            "a ragged or sparse tensor dense, and join a list of words."
        )
    return array


def _first_state(name: str, batch: np.ndarray, pixels: Pixels) -> LeafState:
    """Return the state for an array like this. Pictures and masks are stored as bytes if that keeps their values."""
    state = LeafState(name=name, dtype=batch.dtype.name, shape=batch.shape[1:])
    if pixels == "unscaled":
        as_floats = {"dtype": "float32", "as_bytes": True, "scaling": "* (1 / 255)", "comes_as_bytes": True}
        return state.model_copy(update=as_floats)
    is_decoded = pixels == "decoded"
    if not _is_picture(batch.shape[1:]) or batch.dtype.kind not in "if" or batch.dtype.itemsize == 1:
        return state
    scalings: Sequence[Scaling] = [""]
    if batch.dtype.kind == "f" and batch.max() <= 1:
        scalings = get_args(Scaling)[1:]
    for scaling in scalings:
        if _as_bytes(batch, scaling, is_rounded=False) is not None:
            return state.model_copy(update={"as_bytes": True, "scaling": scaling, "is_rounded": is_decoded})
    # Resizing leaves values between the bytes. Those that use little of the range were transformed in other ways too.
    uses_the_range = batch.max() * (255 if scalings[0] else 1) > 32
    if is_decoded and uses_the_range and _as_bytes(batch, scalings[0], is_rounded=True) is not None:
        return state.model_copy(update={"as_bytes": True, "scaling": scalings[0], "is_rounded": True})
    return state


def _is_picture(shape: tuple[int, ...]) -> bool:
    has_channels = len(shape) == 3 and (shape[0] in IMAGE_CHANNELS or shape[2] in IMAGE_CHANNELS)
    return (len(shape) == 2 or has_channels) and sorted(shape)[-2] >= _LEAST_SIDE and math.prod(shape) > 0


def _as_bytes(array: np.ndarray, scaling: Scaling, *, is_rounded: bool) -> np.ndarray | None:
    """Return the bytes that give these values back, or None if there are none."""
    pixels = np.empty(array.shape, np.uint8)
    values, targets = array.reshape(-1), pixels.reshape(-1)
    for start in range(0, len(values), _VALUES_IN_CACHE):
        part, target = values[start : start + _VALUES_IN_CACHE], targets[start : start + _VALUES_IN_CACHE]
        whole = np.rint(part * np.float32(255 if scaling else 1)) if array.dtype.kind == "f" else part
        if not 0 <= whole.min() <= whole.max() <= 255:
            return None
        target[:] = whole
        if not is_rounded and not np.array_equal(scaled(target, scaling, array.dtype), part):
            return None
    return pixels


def _append(path: Path, arrays: Iterable[np.ndarray]) -> None:
    with path.open("ab") as file:
        for array in arrays:
            file.write(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)


def _write_header(path: Path, dtype: np.dtype, shape: tuple[int | None, ...]) -> None:
    fields = {"descr": np.lib.format.dtype_to_descr(dtype), "fortran_order": False, "shape": shape}
    header = np.lib.format.magic(1, 0) + (_HEADER_BYTES - 10).to_bytes(2, "little") + repr(fields).encode()
    with path.open("r+b") as file:
        file.write(header.ljust(_HEADER_BYTES - 1) + b"\n")
