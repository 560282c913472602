"""Standing between a loop and what it reads: to learn its data and its length, and to serve a trial's batches."""

import contextlib
import functools
import itertools
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from types import ModuleType
from typing import Any

import wrapt

from dsource.nest import Element
from dsource.patches import Patches
from dsource.profiling.measure.compiling import Shapes
from dsource.profiling.rehearsal import iterables
from dsource.profiling.rehearsal.batches import is_batch, quick_shapes, size_of, with_new_containers, without_index
from dsource.profiling.rehearsal.iterables import OPENED_FROM, Origin, Rank
from dsource.profiling.rehearsal.read_ahead import MOST_HELD_BYTES, HeldBatches
from dsource.profiling.rehearsal.syntax import Sources
from dsource.usercode import library_of

_KEPT_ITEMS = 16
_KEPT_SHAPES = 2000


class Tap:
    """One pass over something that a loop reads. It starts to iterate that only when the first item is asked for.

    Attributes:
        origins: The data behind it, the likeliest first. It is empty once an item has shown that it gives no batches.
        opened: The loaders that were opened while it was read, as by a generator that wraps one.
        kept: Its first items. Of an iterator that cannot start again, all are kept, within a limit on memory.
        trial: While this is set, the items come from it.
    """

    def __init__(self, items: Any, iterator: Iterator[Element] | None = None) -> None:
        self.origins = sorted(iterables.origins_of(items), key=lambda origin: -origin.rank)
        self.length = iterables.length_of(items)
        self.opened: list[object] = []
        self.kept: list[Element] = []
        self.shapes: list[Shapes] = []
        self.count = 0
        self.is_data = bool(self.origins)
        self.is_closed = False
        self.trial: Iterator[Element] | None = None
        self._items, self._iterator = items, iterator
        self._held: HeldBatches | None = None
        self._room = MOST_HELD_BYTES
        self._left: list[int | None] = []

    @property
    def origin(self) -> Origin | None:
        return self.origins[0] if self.origins else None

    @property
    def is_one_shot(self) -> bool:
        return bool(self.origins) and isinstance(self.origins[0].data, Iterator) and self.origins[0].rank < Rank.LOADER

    @property
    def held(self) -> HeldBatches:
        """The rest of the pass, for a trial that reads ahead."""
        if self._held is None:
            self._held = HeldBatches(map(lambda _: self._read(), itertools.count()))  # noqa: C417
        return self._held

    def __iter__(self) -> "Tap":
        return self

    def __next__(self) -> Element:
        if self.trial:
            with contextlib.suppress(StopIteration):
                return next(self.trial)
            self.trial = None
        if self._held is None:
            return self._read()
        if self._held.held or self._held.read():
            return self._held.held.popleft()
        raise self._held.error or StopIteration

    def find_length(self, sources: Sources, seconds: float) -> int | None:
        """Return the whole pass's length: by how a generator's own loop runs down, or else by reading to its end."""
        if self.length is None:
            self.length = self._length_of_generator(sources)
        if self.length is None and seconds and self._iterator and not self.is_one_shot:
            left = count_rest(self._iterator, seconds)
            self.length = None if left is None else self.count + left
        return self.length

    def rest(self) -> Iterator[Element]:
        """Return the iterator itself, for a loop that is of no further interest."""
        assert self._iterator is not None
        return self._iterator

    def turn_out_to_train(self) -> None:
        """Say that it takes steps while it is asked for an item. Its data is then what it has opened itself."""
        self.origins, self.is_data = [Origin(loader, Rank.LOADER) for loader in self.opened], False

    def close(self) -> None:
        """Let go of the iterator, so that its workers end when they would without the tap."""
        self._items = self._iterator = self._held = self.trial = None
        self.is_closed = True

    def _read(self) -> Element:
        if self._iterator is None:
            self._iterator = iter(self._items)
        item = next(self._iterator)
        self.count += 1
        if self.is_data:
            self._look_at(item)
        return item

    def _look_at(self, item: Element) -> None:
        if self.count == 1 and self.origins[0].rank < Rank.LOADER and not self.opened and not is_batch(item):
            self.origins, self.is_data = [], False
            return
        if self.count <= _KEPT_SHAPES:
            self.shapes.append(quick_shapes(without_index(item)))
        if self._room > 0 and (self.count <= _KEPT_ITEMS or self.is_one_shot):
            self.kept.append(with_new_containers(item))
            self._room -= size_of(item)
        if self.count <= 3 and self.length is None:
            generator = iterables.generator_behind(self._iterator)
            self._left.append(generator and iterables.left_in(generator))

    def _length_of_generator(self, sources: Sources) -> int | None:
        generator = iterables.generator_behind(self._iterator)
        if generator is None or generator.gi_frame is None or len(self._left) < 3 or None in self._left:
            return None
        position = sources.position(generator.gi_code, generator.gi_frame.f_lasti)
        first, second, third = (left or 0 for left in self._left)
        if len(position.loops) != 1 or not first - second == second - third > 0:
            return None
        return 1 + first // (first - second)


def count_rest(iterator: Iterator[Element], seconds: float) -> int | None:
    """Read to the end and return how many items that took, or None if the time runs out first."""
    deadline, count = time.perf_counter() + seconds, 0
    with contextlib.suppress(Exception):  # The script will meet that error itself, or would never have.
        for count, _ in enumerate(iterator, 1):  # noqa: B007
            if time.perf_counter() > deadline:
                return None
        return count
    return None


def replayed(tap: Tap) -> Iterable[Element]:
    """Return a one-shot iterator's items from its start, as far as they were kept."""
    assert tap.origin
    return itertools.chain(map(without_index, tap.kept), tap.origin.data)


class LibraryPass(wrapt.ObjectProxy):
    """A loader's iterator, for a library that runs the loop itself."""

    def __init__(self, iterator: Iterator[Element], fetch: Callable[[], Element]) -> None:
        super().__init__(iterator)
        self._self_fetch = fetch

    def __iter__(self) -> Iterator[Element]:
        return self

    def __next__(self) -> Element:
        return self._self_fetch()


def watch_loaders(patches: Patches, on_open: Callable[[object, Callable[[], Any], bool], Iterator[Element]]) -> None:
    """Have `on_open(loader, start, is_by_library)` return the iterator whenever a library's loader is iterated."""

    def watch(owner: type, *, may_be_wrapped: bool) -> None:
        original = owner.__iter__  # type: ignore[attr-defined]

        @functools.wraps(original)
        def iterate(loader: object) -> Iterator[Element]:
            def start() -> Iterator[Element]:
                iterator = original(loader)
                with contextlib.suppress(AttributeError):
                    setattr(iterator, OPENED_FROM, loader)
                return iterator

            if not patches.is_open:
                return original(loader)
            caller = library_of(sys._getframe(1).f_code.co_filename)
            return on_open(loader, start, may_be_wrapped and caller not in (None, "dsource"))

        vars(iterate)["autograph_info__"] = None  # AutoGraph then calls it as it is.
        patches.set(owner, "__iter__", iterate)

    def watch_grain(module: ModuleType) -> None:
        for name in ("DataLoader", "MapDataset"):
            if hasattr(module, name):
                watch(getattr(module, name), may_be_wrapped=False)

    # TensorFlow's iterators must stay what they are, since a `tf.function` may take one.
    patches.when_imported("tensorflow", lambda tf: watch(tf.data.Dataset, may_be_wrapped=False))
    patches.when_imported("torch", lambda torch: watch(torch.utils.data.DataLoader, may_be_wrapped=True))
    patches.when_imported("grain._src.python.data_loader", watch_grain)
    patches.when_imported("grain._src.python.dataset.dataset", watch_grain)
