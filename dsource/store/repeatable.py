"""Refusing data that differs from epoch to epoch. A store would freeze one draw of its augmentation for good."""

import itertools
import zlib
from collections.abc import Iterator

import numpy as np

from dsource import elements, nest
from dsource.errors import DsourceError
from dsource.explain import quote_line
from dsource.inputs import Inputs
from dsource.nest import Batch, Element
from dsource.pipeline import lengths, randomness
from dsource.pipeline.stage import Stage
from dsource.reading import pulsing
from dsource.store.calls import UsersCode
from dsource.usercode import Line, definition_of

_COMPARED_FIRST, _COMPARED_LAST = 8, 256
_LEAST_SIDE = 16
_BITS = 2**28
_LEAST_REPEATS, _LEAST_BYTES = 2000, 16


class UnfitError(DsourceError):
    """The data is random or endless, so nothing that was stored of it is of use."""


class Watch:
    """Looks at one mode before it is read, while it is, and afterwards.

    A traced graph shows whether it draws. Python code does not, so its examples are held against a second pass.
    """

    def __init__(self, inputs: Inputs) -> None:
        self._inputs, self._stages = inputs, list(inputs.root.walk(inner=True))
        self._is_opaque = any(not _is_seen_to_repeat(stage) for stage in self._stages)
        self._may_be_endless = lengths.finite_length(inputs.root) is None
        self._seen = np.zeros(_BITS // 8, np.uint8)  # a bit for each example's hash, so that memory stays flat
        self._distinct = self._repeats = 0
        functions = [function for stage in self._stages for function in stage.functions]
        starts = [getattr(one, "defined_at", None) or definition_of(getattr(one, "python", None)) for one in functions]
        self._code = UsersCode(
            [*starts, definition_of(getattr(inputs.source, "get_examples", None)), inputs.defined_at]
        )

    def refuse_if_endless(self) -> None:
        root = self._inputs.root
        is_cut = any(stage.traits.by_position for stage in self._stages) or not self._may_be_endless
        loop = None if is_cut else self._code.endless_loop()
        if loop or lengths.is_endless(root):
            raise self._endless_error(loop)

    def refuse_if_random(self) -> None:
        root = self._inputs.root
        for stage in self._stages:
            if stage.effects.draws or stage.kind == "random":
                raise _random_error(f"{stage.label} draws random numbers", _line_of(stage))
        for shuffle in filter(randomness.reshuffles, randomness.shuffles(root)):
            for cut in root.downstream(shuffle):
                if cut.traits.splits and not lengths.replays(root, shuffle):
                    raise _random_error(f"{cut.label} keeps other examples after each shuffle", _line_of(cut))
        line = self._code.first_draw() if self._is_opaque else None
        if line is None:
            return
        # Where the order changes too, only a whole pass can tell. An iterator allows no second one.
        may_reorder = self._code.shuffles or any(stage.traits.is_random for stage in self._stages)
        may_reorder = may_reorder or elements.is_py_dataset(getattr(self._inputs.loader.original, "original", None))
        if self._inputs.loader.is_one_shot or (not may_reorder and self._first_hashes() != self._first_hashes()):
            raise _random_error("its code draws random numbers", line)

    def note(self, batch: Batch) -> None:
        """Remember the examples that were stored. Raise an error once they only repeat."""
        if not self._is_opaque:
            return
        if not all(isinstance(leaf, np.ndarray) for leaf in nest.flatten(batch)):
            return  # The writer refuses it.
        for example in elements.examples_in(batch):
            place, bit = _place_of(example)
            is_new = not self._seen[place] & bit
            self._seen[place] |= bit
            self._distinct, self._repeats = self._distinct + is_new, 0 if is_new else self._repeats + 1
        # Examples of a few bytes may well repeat in data that ends.
        is_telling = sum(leaf.nbytes for leaf in nest.flatten(example)) >= _LEAST_BYTES
        if self._may_be_endless and is_telling and self._repeats > max(_LEAST_REPEATS, 3 * self._distinct):
            raise self._endless_error(None)

    def refuse_if_another_pass_differs(self, *, needs_a_draw: bool = False) -> None:
        """With `needs_a_draw`, a difference counts only if the code has a call that could have caused it."""
        if not self._is_opaque or self._inputs.loader.is_one_shot:
            return
        if needs_a_draw and not self._code.first_draw():
            return
        places = [_place_of(example) for example in self._first_examples(_COMPARED_LAST)]
        new = sum(not self._seen[place] & bit for place, bit in places)
        if new > sum(map(dropped_by, self._stages)):
            raise self.random_error(f"{new} of {len(places)} examples of a second pass were not in the first")

    def random_error(self, cause: str) -> DsourceError:
        return _random_error(cause, self._code.first_draw(anywhere=True) or self._inputs.defined_at)

    def _endless_error(self, loop: Line | None) -> DsourceError:
        repeats = [_line_of(stage) for stage in self._stages if stage.kind == "repeat"]
        line = next(filter(None, [loop, *repeats, self._inputs.defined_at]), None)
        where = f"\n{quote_line(*line)}" if line else ""
        return UnfitError(f"The data repeats without end. Prepare one pass over it, and repeat the store.{where}")

    def _first_examples(self, count: int) -> list[Element]:
        def read() -> list[Element]:
            examples = itertools.chain.from_iterable(map(elements.examples_in, as_batches(self._inputs)))
            return list(itertools.islice(examples, count))

        return self._inputs.run(read)

    def _first_hashes(self) -> set[tuple[int, int]]:
        return set(map(_place_of, self._first_examples(_COMPARED_FIRST)))


def as_batches(inputs: Inputs) -> Iterator[Element]:
    """Yield one pass as NumPy batches. A single example becomes a batch of one, as does each row of a ragged batch."""
    is_batched = inputs.is_batched and not _yields_single_examples(inputs)
    for element in map(elements.to_numpy, pulsing(inputs.batches)):
        is_dense = all(isinstance(leaf, np.ndarray) for leaf in nest.flatten(element))
        if is_batched and is_dense and elements.batch_length(element) is not None:
            if elements.batch_length(element):
                yield element
            continue
        for example in elements.examples_in(element) if is_batched else [element]:
            yield nest.map_structure(lambda leaf: leaf[None] if isinstance(leaf, np.ndarray) else leaf, example)


def _yields_single_examples(inputs: Inputs) -> bool:
    """Return whether a generator gives sequences of ids or colour pictures, whose first dimension is no batch."""
    if not inputs.is_bare or inputs.root.kind not in ("generator", "iterable", "chained_generator"):
        return False
    samples = [nest.flatten(element) for element in inputs.peek(4)]
    leaves, first = samples[0], samples[0][0]
    if all(len(leaf.shape) == 1 for leaf in leaves):  # Of batches, only the last is shorter than the others.
        return first.dtype.kind in "iu" and len({sample[0].shape for sample in samples[:-1]}) > 1
    is_colour = len(first.shape) == 3 and first.shape[2] == 3 and min(first.shape[:2]) >= _LEAST_SIDE
    return is_colour and all(leaf.shape[:2] == first.shape[:2] for leaf in leaves)


def dropped_by(stage: Stage) -> int:
    """Return the most examples that a stage drops from the end of a pass."""
    if stage.traits.batches and stage.arguments.get("drop_remainder"):
        return (stage.arguments.get("batch_size") or 1) - 1
    return 0


def _is_seen_to_repeat(stage: Stage) -> bool:
    only_orders = stage.kind in ("shuffle", "permute")
    return only_orders or (randomness.is_repeatable(stage) and stage.traits.is_known and stage.kind != "generator")


def _random_error(cause: str, line: Line | None) -> DsourceError:
    where = f"\n{quote_line(*line)}" if line else ""
    return UnfitError(
        f"The data is random: {cause}, and a store would give the same draw in every epoch. Prepare the data "
        f"without its random steps, and apply them to the store's batches.{where}"
    )


def _line_of(stage: Stage) -> Line | None:
    """Return the line of a stage's random op, or else that of the call which built the stage."""
    for function in stage.functions:
        for node in getattr(function, "nodes", ()):
            if node.op in function.drawing_ops and (line := function.line_of(node.name)):  # type: ignore[attr-defined]
                return line
    return Line(stage.site.file, stage.site.line) if stage.site and stage.site.is_users else None


def _place_of(example: Element) -> tuple[int, int]:
    """Return the byte and the bit that stand for an example."""
    place, bit = divmod(digest_of(example) % _BITS, 8)
    return place, 1 << bit


def digest_of(example: Element) -> int:
    """Return a checksum. Zeros at the end do not count, since they may be a batch's padding."""
    digest = 0
    for leaf in map(np.asarray, nest.flatten(example)):
        if leaf.dtype.kind in "OSUT":
            leaf = np.array([text if isinstance(text, bytes) else str(text).encode() for text in leaf.ravel().tolist()])
        digest = zlib.crc32(leaf.tobytes().rstrip(b"\0") + b"|", digest)
    return digest
