"""The time that training will spend compiling the step again, projected from a sample of its batches' shapes."""

import collections
import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from dsource import nest
from dsource.nest import Batch

Shapes = tuple[tuple[int | None, ...], ...]  # of a batch's leaves

# Padding to this many shapes is the cure for recompiling, so compiling for them is no waste.
FEW_SHAPES = 8
# TensorFlow traces the first shapes one by one, and then one function for all that follow.
TRACED_APART = 3
_ADVISED_LENGTHS = 4
_LEAST_COMPILE = 0.02


@dataclass(frozen=True)
class Compiling:
    """A step that compiles for each new shape, and the shapes of the batches that were read, in order."""

    seconds: float  # for one shape
    shapes: Sequence[Shapes]

    def expected_shapes(self, batches: int) -> float:
        """Return how many different shapes that many batches will have.

        Past the sample this is Chao's extrapolation: the shapes seen once or twice tell how many are still unseen.
        """
        counts = collections.Counter(self.shapes[:batches])
        further = batches - len(self.shapes)
        once, twice = (sum(count == times for count in counts.values()) for times in (1, 2))
        unseen = once * (once - 1) / (2 * (twice + 1))
        if further <= 0 or not unseen:
            return len(counts)
        chance = once / (len(self.shapes) * unseen + once)  # that a batch has one given shape of the unseen
        return len(counts) + unseen * (1 - (1 - chance) ** further)

    def avoidable_seconds(self, batches: int) -> float:
        """Return the compiling, over that many batches, that padding to a few lengths would save."""
        return max(0.0, self.expected_shapes(batches) - _ADVISED_LENGTHS) * self.seconds

    def lengths(self) -> list[int]:
        """Return a few lengths that cover the dimension which varies most. None are given if only the rows vary."""
        sizes: dict[tuple[int, int], set[int]] = collections.defaultdict(set)
        for shapes in set(self.shapes):
            for leaf, shape in enumerate(shapes):
                for axis, size in enumerate(shape[1:]):
                    sizes[leaf, axis].add(size or 0)
        most_varied = max(sizes.values(), key=len, default=set())
        if len(most_varied) < 2:
            return []
        return few_lengths(max(most_varied))


def shapes_of(batch: Batch) -> Shapes:
    return tuple(tuple(getattr(leaf, "shape", ())) for leaf in nest.flatten(batch))


def few_lengths(longest: int) -> list[int]:
    """Return evenly spaced multiples of 8, the last of which is at least `longest`."""
    spacing = 8 * math.ceil(longest / _ADVISED_LENGTHS / 8)
    return list(range(spacing, longest + spacing, spacing))


def has_many_shapes(shapes: Sequence[Shapes]) -> bool:
    """Return whether there are more than a few. Where most batches are full, the short ones at the end do not count."""
    rows = collections.Counter(each[0][:1] for each in shapes if each)
    if not rows:
        return False
    full, count = rows.most_common(1)[0]
    if count > len(shapes) / 2 and len(rows) <= 2 * FEW_SHAPES:
        shapes = [each for each in shapes if each and each[0][:1] == full]
    return len(set(shapes)) > FEW_SHAPES


def seconds_per_compile(first_step_extras: Sequence[float], step: float, *, is_jit: bool) -> float | None:
    """Return what a new shape costs, given how much longer each shape's first step took. None if it costs nothing.

    `is_jit` says that the step is known to compile for each shape, so that even one shape tells the cost.
    """
    extras = first_step_extras[TRACED_APART:]
    if len(extras) < 2:
        if not is_jit:
            return None
        extras = first_step_extras[1:] or first_step_extras
    if statistics.median_low(extras) < _LEAST_COMPILE + step / 4:
        return None
    return statistics.median(extras)
