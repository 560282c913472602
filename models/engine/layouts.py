"""Where the examples lie in a tensor of an ordinary, batched pass."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import tensorflow as tf

from dsource.models.engine.sites import Site, repeated
from dsource.models.rules.forms import Size, dims, reshape

OUTPUT = -1


@dataclass(frozen=True)
class Layout:
    axis: int
    rows: int | None
    """Each example's share of that axis, if it is fixed."""
    interleaved: bool
    """Whether the examples take turns along the axis, as in a time-major fold, or each has its rows together."""

    def stack(self, tensor: tf.Tensor, examples: Size) -> tf.Tensor:
        sizes = dims(tensor)
        rows = self.rows or sizes[self.axis] // examples
        sizes[self.axis : self.axis + 1] = [rows, examples] if self.interleaved else [examples, rows]
        # Naming the count makes a tensor of any other size an error. Shape inference has that covered for one row.
        split = reshape(tensor, sizes) if self.rows == 1 else tf.reshape(tensor, sizes)
        position = self.axis + self.interleaved
        if position == 0:
            return split
        return tf.transpose(split, [position, *(axis for axis in range(len(sizes)) if axis != position)])


Layouts = Mapping[tuple[int, int], Layout]
"""By a site's number and the slot of one of its operands, or OUTPUT. Tensors that the examples share have none."""


def numbered(sites: Sequence[Sequence[Site]]) -> list[Site]:
    """Every site of every variable, in an order that is the same for each trace."""
    return [site for roots in sites for root in roots for site in root.walk()]


def stacked(tensor: tf.Tensor, layout: Layout | None, examples: Size) -> tf.Tensor:
    return repeated(tensor, examples) if layout is None else layout.stack(tensor, examples)
