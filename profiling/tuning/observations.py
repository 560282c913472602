"""What a few reads show of some data, and whether two pipelines agree on that. Every fix and patch is judged so."""

import contextlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from dsource.nest import Element
from dsource.profiling.tuning.reader import Reader, Sample, differing_components, digest, same_in_any_order

MOST_ELEMENTS = 300
_SECONDS = 0.5
# Fixing the draws slows the code down.
_MOST_WITH_FIXED_DRAWS = 64
# Gives a copy whose Python code runs under contention. Given True, each example gets the same draws in every copy.
OpenCopy = Callable[[bool], contextlib.AbstractContextManager[Iterable[Element]]]


@dataclass(frozen=True)
class Observation:
    first: Sample  # from the start of the first epoch
    is_whole: bool  # that is all of the epoch
    random: set[int]  # the components that differ when it is read afresh, in the same order
    varying: set[int]  # those that differ in its second epoch
    length: float | None  # as the library states it
    fixed: Sample = field(default_factory=list)  # with fixed draws, if anything is random
    loose: set[int] = field(default_factory=set)  # the components that differ even then

    @property
    def count(self) -> int:
        """How many elements to ask of the other pipeline. With one more, it must come to its end too."""
        return len(self.first) + self.is_whole


def observe(
    reader: Reader,
    open_copy: OpenCopy,
    length: float | None = None,
    count: int | None = None,
    *,
    seconds: float = _SECONDS,
    most: int = MOST_ELEMENTS,
    second_epoch: bool = True,
    may_be_random: bool = True,
) -> Observation:
    """Read two epochs of one copy and one of another. If those start differently, read two more with fixed draws.

    Data that is to be compared with some that is not random needs no other copy, since any draw would show.
    """

    def sample(fixes_draws: bool, count: int) -> Sample:
        with open_copy(fixes_draws) as data:
            return reader.sample(data, count)

    with open_copy(False) as data:
        first = reader.sample(data, count) if count else reader.sample(data, most, seconds)
        varying = differing_components(first, reader.sample(data, len(first))) if second_epoch else set()
    if count and not may_be_random:
        return Observation(first, len(first) < count, set(), varying, length)
    again = sample(False, len(first) + 1)
    random = differing_components(first, again[: len(first)])
    fixed, loose = [], set[int]()
    if random:
        fixed = sample(True, min(len(first), _MOST_WITH_FIXED_DRAWS))
        loose = differing_components(fixed, sample(True, max(1, len(fixed))))
    return Observation(first, len(again) <= len(first), random, varying, length, fixed, loose)


def difference(old: Observation, new: Observation, *, reorder: bool = False, could_race: bool = False) -> str | None:
    """Return how the new data differs from the old, as the end of a sentence, or None if it does not.

    With `could_race`, every value must be compared. Otherwise the new pipeline is sound by its construction.
    """
    if not old.first or not new.first or len(old.first[0]) != len(new.first[0]):
        return None if old.first == new.first == [] else "changes the data"
    steady = [index for index in range(len(old.first[0])) if index not in old.random]
    if old.random - new.random or old.varying - new.varying:
        return "repeats what was random"
    if reorder:
        return _difference_in_any_order(old, new, steady)
    # Where everything is random, a filter may be too.
    if steady and (old.length, len(old.first)) != (new.length, len(new.first)):
        return "yields another number of elements"
    if steady and differing_components(old.first, new.first) - old.random:
        return "changes the data"
    shared = min(len(old.fixed), len(new.fixed))
    if differing_components(old.fixed[:shared], new.fixed[:shared]) - old.loose:
        return "changes the data"
    if could_race and old.loose:
        return "cannot be compared, since the data differs from read to read even with its random draws fixed"
    return None


def _difference_in_any_order(old: Observation, new: Observation, steady: list[int]) -> str | None:
    before, after = (_examples(each.first, steady) for each in (old, new))
    if steady and old.is_whole and new.is_whole and not same_in_any_order(before, after):
        return "yields other examples"
    if steady and len(set(map(digest, before))) == len(before) and len(set(map(digest, after))) < 0.75 * len(after):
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
