"""What a few reads show of some data, and whether two pipelines agree on that."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from dsource.nest import Element
from dsource.profiling.tuning.reader import Reader, Sample, differing_components, digest, same_in_any_order

MOST_ELEMENTS = 300
_SECONDS = 0.5


@dataclass(frozen=True)
class Observation:
    first: Sample  # from the start of the first epoch
    is_whole: bool  # that is all of the epoch
    random: set[int]  # the components that differ when it is read afresh, in the same order
    varying: set[int]  # those that differ in its second epoch
    length: float | None  # as the library states it

    @property
    def count(self) -> int:
        """How many elements to ask of the other pipeline. With one more, it must come to its end too."""
        return len(self.first) + self.is_whole


def observe(
    reader: Reader, make_copy: Callable[[], Iterable[Element]], length: float | None, count: int | None = None
) -> Observation:
    """Read two epochs of one copy and one of another, which must all start alike but for what is random."""
    data = make_copy()
    first = reader.sample(data, count) if count else reader.sample(data, MOST_ELEMENTS, _SECONDS)
    again = reader.sample(make_copy(), len(first) + 1)
    is_whole = len(again) <= len(first)
    random = differing_components(first, again[: len(first)])
    return Observation(first, is_whole, random, differing_components(first, reader.sample(data, len(first))), length)


def difference(old: Observation, new: Observation, *, reorder: bool = False) -> str | None:
    """Return how the new data differs from the old, as the end of a sentence, or None if it does not."""
    if not old.first or not new.first or len(old.first[0]) != len(new.first[0]):
        return None if old.first == new.first == [] else "changes the data"
    fixed = [index for index in range(len(old.first[0])) if index not in old.random]
    if old.random - new.random or old.varying - new.varying:
        return "repeats what was random"
    if reorder:
        return _difference_in_any_order(old, new, fixed)
    # Where everything is random, a filter may be too.
    if fixed and (old.length, len(old.first)) != (new.length, len(new.first)):
        return "yields another number of elements"
    if fixed and differing_components(old.first, new.first) - old.random:
        return "changes the data"
    return None


def _difference_in_any_order(old: Observation, new: Observation, fixed: list[int]) -> str | None:
    before, after = (_examples(each.first, fixed) for each in (old, new))
    if fixed and old.is_whole and new.is_whole and not same_in_any_order(before, after):
        return "yields other examples"
    if fixed and len(set(map(digest, before))) == len(before) and len(set(map(digest, after))) < 0.75 * len(after):
        return "repeats examples"
    return None


def _examples(sample: Sample, components: list[int]) -> Sample:
    """Return these components of each row, where the elements are batches."""
    examples = []
    for element in sample:
        parts = [element[index] for index in components]
        sizes = {part.shape[:1] for part in parts}
        if len(sizes) == 1 and sizes != {()}:
            examples += [[part[row : row + 1] for part in parts] for row in range(len(parts[0]))]
        else:
            examples.append(parts)
    return examples
