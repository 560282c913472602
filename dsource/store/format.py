"""A store on the disk: `dsource.json`, and a folder for each split with an .npy file for each array of an example.

An array whose size varies is stored flat, one example after the other, beside an .npy file of their shapes. Text is
stored so too, as its bytes.
"""

import collections
import functools
import json
import math
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
import pydantic

from dsource import nest
from dsource.errors import DsourceError
from dsource.nest import Element
from dsource.spec import Spec

MANIFEST = "dsource.json"
VERSION = 1
SPLITS = ("train", "val", "test", "unlabeled")
# How bytes become the values that were given. Code that rescales pictures does one of these, which round differently.
Scaling = Literal["", "* (1 / 255)", "/ 255"]
# TensorFlow takes over an array that is aligned like this, and copies any other.
_ALIGNMENT = 64
_LEAST_REUSED_BYTES, _MOST_UNUSED = 2**20, 8


class _Record(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(ser_json_inf_nan="strings")


class Leaf(_Record):
    """One array of an example. The fields from `shape` to `multi_hot` are those of its `Spec`."""

    file: str = pydantic.Field(pattern=r"^\w[\w-]*\.npy$")
    shapes: str | None = pydantic.Field(None, pattern=r"^\w[\w.-]*\.npy$")
    scaling: Scaling = ""
    shape: tuple[int | None, ...]
    dtype: str
    value_range: tuple[float, float] | None = None
    class_names: tuple[str, ...] | None = None
    multi_hot: bool = False

    @property
    def spec(self) -> Spec:
        return Spec(**self.model_dump(include={"shape", "dtype", "value_range", "class_names", "multi_hot"}))


class Split(_Record):
    """`structure` is that of an element, with the place in `leaves` for each array."""

    length: int
    structure: Any
    leaves: list[Leaf]
    ids: Leaf | None = None


class Origin(_Record):
    """What a store was made from.

    Attributes:
        files: The size and the time of change, in nanoseconds, of each data file.
        counts: For a folder, how many files of each suffix lay below it, which shows those that were added.
        code: The SHA-256 of each of the user's Python files.
    """

    target: str
    options: dict[str, str] = {}
    files: dict[str, tuple[int, int]] = {}
    counts: dict[str, dict[str, int]] = {}
    code: dict[str, str] = {}


class Facts(_Record):
    """What a ready-made source knows about its examples, beyond their specs.

    Attributes:
        is_one_record_each: Whether each example is known to come from one record alone, as privacy needs.
        columns: For a table or texts, the kind of each column.
    """

    is_one_record_each: bool = False
    label_origin: str = ""
    task: str | None = None
    chosen_by_data: tuple[str, ...] = ()
    columns: dict[str, str] = {}


class Manifest(_Record):
    version: int = VERSION
    splits: dict[Annotated[str, pydantic.Field(pattern=f"^({'|'.join(SPLITS)})$")], Split]
    facts: Facts
    origin: Origin


def read_manifest(folder: Path) -> Manifest:
    try:
        content = json.loads((folder / MANIFEST).read_bytes())
        if content["version"] > VERSION:
            raise DsourceError(f"{folder} is a store of version {content['version']}. Upgrade dsource to read it.")
        return Manifest.model_validate(content)
    except DsourceError:
        raise
    except (OSError, ValueError, KeyError, TypeError) as error:
        cause = str(error).splitlines()[0]
        raise DsourceError(f"{folder / MANIFEST} is missing or damaged ({cause}). Prepare the data again.") from None


def structure_of(element: Element) -> Any:
    """Return an element's structure as JSON. A dict is a list of pairs, since its keys need not be text."""
    places = nest.pack_as(element, range(len(nest.flatten(element))))

    def plain(part: Element) -> Any:
        if isinstance(part, dict):
            return {"dict": [[key, plain(value)] for key, value in part.items()]}
        return list(map(plain, part)) if nest.is_nested(part) else part

    return plain(places)


def in_structure(structure: Any, leaves: list[Any]) -> Element:
    if isinstance(structure, dict):
        return {key: in_structure(part, leaves) for key, part in structure["dict"]}
    if isinstance(structure, list):
        return tuple(in_structure(part, leaves) for part in structure)
    return None if structure is None else leaves[structure]


def scaled(stored: np.ndarray, scaling: Scaling, dtype: np.dtype, out: np.ndarray | None = None) -> np.ndarray:
    """Return stored values as they were given."""
    out = np.empty(stored.shape, dtype) if out is None else out
    # Casting first and scaling in place takes 0.6 of the time of NumPy's one step for both.
    out[...] = stored.view(dtype) if stored.dtype.kind == "V" else stored
    if scaling == "/ 255":
        out /= dtype.type(255)
    elif scaling:
        out *= dtype.type(1 / 255)
    return out


class MappedLeaf:
    """One array of all of a split's examples. With `rescale=False`, a picture stays the bytes that it is stored as."""

    def __init__(self, folder: Path, leaf: Leaf, length: int, *, rescale: bool = True) -> None:
        self.spec, self._scaling = leaf.spec, leaf.scaling
        if leaf.scaling and not rescale:
            self.spec, self._scaling = Spec(leaf.shape, "uint8"), ""
        self._memory = _BatchMemory()
        self._values = _mapped(folder / leaf.file)
        self._shapes = _mapped(folder / leaf.shapes) if leaf.shapes else None
        is_whole = self._values.shape == (length, *leaf.shape)
        if self._shapes is not None:
            is_whole = len(self._shapes) == length and self._starts[-1] == len(self._values)
        if not is_whole:
            raise DsourceError(f"{folder / leaf.file} does not fit {MANIFEST}. Prepare the data again.")

    def __getitem__(self, rows: np.ndarray) -> np.ndarray:
        """Return a batch. Examples that differ in size are padded to the largest."""
        if self.spec.dtype.kind == "O":
            texts = np.empty(len(rows), object)
            texts[:] = [example.tobytes() for example in self._examples(rows)]
            return texts
        if self._shapes is None:
            return self._gathered(rows)
        largest = self._shapes[rows].max(axis=0) if len(rows) else [size or 0 for size in self.spec.shape]
        is_padded_below_zero = self.spec.is_padded or self.spec.shape == (None, 4)  # as boxes and their classes are
        padding = -1 if is_padded_below_zero and self.spec.dtype.kind in "if" else 0
        batch = np.full((len(rows), *largest), padding, self.spec.dtype)
        for padded, example in zip(batch, self._examples(rows), strict=True):
            scaled(example, self._scaling, self.spec.dtype, padded[tuple(map(slice, example.shape))])
        return batch

    @functools.cached_property
    def _starts(self) -> np.ndarray:
        return np.append(0, np.cumsum(np.prod(self._shapes, axis=1)))  # type: ignore[arg-type]

    def _examples(self, rows: np.ndarray) -> Iterator[np.ndarray]:
        assert self._shapes is not None
        for row in rows:
            yield self._values[self._starts[row] : self._starts[row + 1]].reshape(self._shapes[row])

    def _gathered(self, rows: np.ndarray) -> np.ndarray:
        batch = self._memory.empty((len(rows), *self._values.shape[1:]), self.spec.dtype)
        if self._values.dtype == batch.dtype:
            return self._values.take(rows, axis=0, out=batch, mode="clip")  # The other modes copy twice.
        if math.prod(batch.shape[1:]) < 2**14:
            return scaled(self._values[rows], self._scaling, batch.dtype, batch)
        for example, row in zip(batch, rows, strict=True):  # Straight from the map, with no batch of bytes between.
            scaled(self._values[row], self._scaling, batch.dtype, example)
        return batch


def name_reader(folder: Path, ids: Leaf, length: int) -> Callable[[int], str]:
    texts = MappedLeaf(folder, ids, length)
    return lambda row: texts[np.array([row])][0].decode(errors="surrogateescape")


def _mapped(path: Path) -> np.ndarray:
    try:
        return np.asarray(np.load(path, mmap_mode="r", allow_pickle=False))
    except (OSError, ValueError, EOFError) as error:
        raise DsourceError(f"{path} is missing or cut off ({error}). Prepare the data again.") from None


class _BatchMemory:
    """Aligned memory for batches. It is used again once nothing refers to it, since new pages are slow to come by."""

    def __init__(self) -> None:
        self._unused: collections.deque[np.ndarray] = collections.deque(maxlen=_MOST_UNUSED)

    def empty(self, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        size = math.prod(shape) * dtype.itemsize
        if size < _LEAST_REUSED_BYTES:
            return np.empty(shape, dtype)
        try:
            memory = self._unused.pop()
        except IndexError:
            memory = np.empty(0, np.uint8)
        if len(memory) != size + _ALIGNMENT:
            memory = np.empty(size + _ALIGNMENT, np.uint8)
        # Views of this array keep it alive, since it does not itself have an array for its base.
        lent = np.frombuffer(memory.data, np.uint8, size, offset=-memory.ctypes.data % _ALIGNMENT)
        weakref.finalize(lent, self._unused.append, memory)
        return lent.view(dtype).reshape(shape)
