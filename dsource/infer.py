"""Specs read from the data, and what their shapes suggest."""

import dataclasses
from collections.abc import Iterable

from dsource import elements, nest
from dsource.nest import Data, Element, Specs
from dsource.spec import Layout, Spec, as_specs

_SAMPLE = 16
IMAGE_CHANNELS = (1, 3, 4)


def infer_spec(data: Iterable[Element], *, batched: bool = False) -> Specs:
    """Return shapes and dtypes only, since the range of a sample is no promise about the rest.

    A Dataset that knows its ranks is not read. The last batch may be short, so `batched` leaves that size open.
    """
    specs = spec_stated_by(data)
    if specs is not None:
        return specs
    specs = nest.map_structure(_common_spec, *elements.peek(data, _SAMPLE))
    if batched:
        return with_batch_size(specs, None)
    return specs


def spec_stated_by(data: Data) -> Specs | None:
    """Return the specs of a Dataset that knows all its ranks, or else None."""
    if not elements.is_tf_dataset(data):
        return None
    specs = nest.map_structure(lambda spec: spec if hasattr(spec, "shape") else None, data.element_spec)
    if any(spec.shape.rank is None for spec in nest.flatten(specs)):
        return None
    return as_specs(specs)


def spec_of_value(value: Element) -> Spec:
    layout: Layout = "dense"
    if elements.is_ragged(value):
        layout = "ragged"
    elif elements.is_sparse(value) or elements.is_scipy_sparse(value):
        layout = "sparse"
    return Spec(elements.shape_of(value), value.dtype, layout=layout)


def with_batch_size(specs: Element, size: int | None) -> Element:
    """Return the specs of a batch with another first dimension."""

    def resized(spec: Spec) -> Spec:
        if not spec.shape:
            return spec
        return dataclasses.replace(spec, shape=(size, *spec.shape[1:]))

    return nest.map_structure(resized, specs)


def could_be_batch(specs: Element) -> bool:
    """Return whether all leaves have a first dimension, and agree on it."""
    shapes = [spec.shape for spec in nest.flatten(specs)]
    if not shapes or not all(shapes):
        return False
    return len({shape[0] for shape in shapes} - {None}) <= 1


def looks_batched(specs: Element) -> bool:
    """Guess from shapes alone whether elements are batches, for data that does not say."""
    if not could_be_batch(specs):
        return False
    leaves = nest.flatten(specs)
    ranks = {len(spec.shape) for spec in leaves}
    if ranks == {1}:
        # Columns of a table or lines of text, as opposed to one vector or one sequence of tokens.
        is_table = len(leaves) > 2 and all(spec.shape[0] is None for spec in leaves)
        return is_table or any(spec.dtype.kind == "O" for spec in leaves)
    shape = leaves[0].shape
    if 1 in ranks or (shape[0] is None and shape[1] is not None):
        return True
    is_colour_image = len(shape) == 3 and shape[2] in IMAGE_CHANNELS
    is_square_image = len(shape) == 2 and shape[0] is not None and shape[0] == shape[1]
    return not (is_colour_image or is_square_image)


def _common_spec(*values: Element) -> Spec:
    first = spec_of_value(values[0])
    shape = list(first.shape)
    for other in map(elements.shape_of, values):
        for axis, size in enumerate(other):
            if len(other) == len(shape) and size != shape[axis]:
                shape[axis] = None
    return dataclasses.replace(first, shape=tuple(shape))
