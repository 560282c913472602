"""Passes over what may be a loop's data, whose every `next` goes through the finder in `loops`."""

import enum
import functools
import inspect
import itertools
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from types import CellType, CodeType, FunctionType, GeneratorType

import wrapt

from dsource.nest import Element
from dsource.usercode import library_of

# The user's frames on a stack, innermost first.
Stack = tuple[tuple[CodeType, int], ...]
Fetch = Callable[[], Element]

# Iterables of these packages are no data, or else they wrap data that is tapped by itself.
_NOT_DATA = {"builtins", "itertools", "collections", "_io", "tqdm", "rich", "numpy", "pandas", "jax", "jaxlib"}
_TAPPED_INSIDE = {"tensorflow", "tensorflow_datasets", "torch", "tqdm", "rich", "python", "dsource"}


class Rank(enum.IntEnum):
    """How likely something is to be the data, where a loop reads several: a batch may be split into a list."""

    LIST = 1
    ITERATOR = 2
    LOADER = 3


@dataclass(eq=False)
class Tap:
    """One pass. It lives as long as its iterator, which it must therefore not hold unless that is the data."""

    data: object  # a loader, a list, an iterator, or a function that makes the iterator anew
    rank: Rank
    opened_at: Stack
    fetch: Callable[["Tap", Fetch], Element]
    deliver: Callable[[Element], Element] | None = None  # turns a batch of `data` into what the loop gets
    is_data: bool = True  # until an element shows otherwise
    example: Element = None
    fetched_at: Stack = ()
    first_fetch: float = 0.0  # by the clock
    last_fetch: float = 0.0
    seconds: float = 0.0  # that the last fetch took

    @property
    def origin(self) -> object:
        """What is the same in all passes over this data."""
        if isinstance(self.data, functools.partial):
            return self.data.func.__code__
        return self.data


class TappedIterable(wrapt.ObjectProxy):
    def __init__(self, data: object, start: Callable[[], Iterator[Element]]) -> None:
        super().__init__(data)
        self._self_start = start

    def __iter__(self) -> Iterator[Element]:
        return self._self_start()


class TappedIterator(wrapt.ObjectProxy):
    def __init__(self, iterator: Iterator[Element], tap: Tap) -> None:
        super().__init__(iterator)
        self._self_tap = tap

    def __iter__(self) -> Iterator[Element]:
        return self

    def __next__(self) -> Element:
        return self._self_tap.fetch(self._self_tap, self.__wrapped__.__next__)


def tapped(iterator: Iterator[Element], tap: Tap) -> Iterator[Element]:
    """Return the iterator with the tap on it. TensorFlow's stay what they are, since a tf.function may take one."""
    if _package_of(iterator) != "tensorflow":
        return TappedIterator(iterator, tap)
    vars(iterator)["dsource_tap"] = tap
    iterator.__class__ = _tapping_subclass(iterator.__class__)
    return iterator


@functools.cache
def _tapping_subclass(base: type) -> type:
    tensorflow = sys.modules["tensorflow"]

    def through_tap(name: str) -> Callable[..., Element]:
        def method(iterator: object, *args: object, **kwargs: object) -> Element:
            read = functools.partial(getattr(base, name), iterator, *args, **kwargs)
            tap = vars(iterator).get("dsource_tap")
            if tap is None or not tensorflow.executing_eagerly():
                return read()
            return tap.fetch(tap, read)

        # AutoGraph calls it as it is. `do_not_convert` would stay in force once the script is suspended in here.
        vars(method)["autograph_info__"] = None
        return method

    methods = {name: through_tap(name) for name in ("__next__", "get_next")}
    return type(base)(base.__name__, (base,), {"__module__": base.__module__, **methods})


def rank_of(data: object) -> Rank | None:
    """Return None for what needs no tap here. A Dataset and a DataLoader get theirs from their own `__iter__`."""
    kind = type(data)
    if kind in (list, tuple):
        return Rank.LIST if data and is_batch(data[0]) else None  # type: ignore[index]
    if kind in (TappedIterable, TappedIterator):
        return None
    if isinstance(data, GeneratorType):
        return None if library_of(data.gi_code.co_filename) in _TAPPED_INSIDE else Rank.ITERATOR
    if kind in (map, filter):
        return Rank.ITERATOR
    if _package_of(data) in _NOT_DATA or not hasattr(kind, "__iter__") or isinstance(data, Mapping):
        return None
    if getattr(kind.__iter__, "__module__", "").partition(".")[0] in _TAPPED_INSIDE:
        return None
    return Rank.ITERATOR if hasattr(kind, "__next__") else Rank.LOADER


def is_batch(element: object) -> bool:
    """Return whether it holds arrays. Row numbers or file names are no batch: the loop then loads in its own body."""
    dimensions = _dimensions(element)
    if dimensions:
        is_indices = dimensions == 1 and "int" in str(getattr(element, "dtype", ""))
        return not is_indices and not hasattr(element, "assign")
    return _holds_array(element, depth=3)


def _holds_array(value: object, depth: int) -> bool:
    if _dimensions(value):
        return True
    parts: Iterable[object] = ()
    if isinstance(value, Mapping):
        parts = value.values()
    elif isinstance(value, list | tuple):
        parts = value
    elif not callable(value) and not inspect.ismodule(value):
        parts = getattr(value, "__dict__", {}).values()
    return depth > 0 and any(_holds_array(part, depth - 1) for part in itertools.islice(parts, 16))


def _dimensions(value: object) -> int:
    try:
        return len(value.shape)  # type: ignore[attr-defined]
    except Exception:  # It is any object of the user's.
        return 0


def restartable(iterator: object) -> object:
    """Return a function that makes the same generator anew, if it has not started. Otherwise return it as it is."""
    if not isinstance(iterator, GeneratorType) or inspect.getgeneratorstate(iterator) != inspect.GEN_CREATED:
        return iterator
    assert iterator.gi_frame
    code, values = iterator.gi_code, dict(iterator.gi_frame.f_locals)
    if any(isinstance(value, Iterator) for value in values.values()) or not values.keys() >= {*code.co_freevars}:
        return iterator
    cells = tuple(CellType(values[name]) for name in code.co_freevars)
    function = FunctionType(code, iterator.gi_frame.f_globals, closure=cells)
    signature = inspect.signature(function)
    if not values.keys() >= signature.parameters.keys():
        return iterator
    call = inspect.BoundArguments(signature, {name: values[name] for name in signature.parameters})
    return functools.partial(function, *call.args, **call.kwargs)


def user_stack(thread: int | None = None) -> Stack:
    """Return the user's frames in this thread, or in the one with that id."""
    frames = traceback.walk_stack(sys._current_frames()[thread] if thread else sys._getframe())
    return tuple((frame.f_code, line) for frame, line in frames if library_of(frame.f_code.co_filename) is None)


def _package_of(value: object) -> str:
    return type(value).__module__.partition(".")[0]
