"""Specs read from the data."""

import dataclasses
from collections.abc import Iterable
from typing import Any

from dsource import elements, nest
from dsource.spec import Layout, Spec, as_specs

_SAMPLE = 16
IMAGE_CHANNELS = (1, 3, 4)


def infer_spec(data: Iterable[Any], *, batched: bool = False) -> Any:
    """Shapes and dtypes only: the range of a sample is no promise about the rest.

    A Dataset that knows its ranks is not read. The last batch may be short, so `batched` leaves that size open.
    """
    if elements.is_tf_dataset(data):
        known = data.element_spec  # type: ignore[attr-defined]
        known = nest.map_structure(lambda spec: spec if hasattr(spec, "shape") else None, known)
        if all(spec.shape.rank is not None for spec in nest.flatten(known)):
            return as_specs(known)
    specs = nest.map_structure(_common_spec, *elements.peek(data, _SAMPLE))
    return with_batch_size(specs, None) if batched else specs


def with_batch_size(specs: Any, size: int | None) -> Any:
    return nest.map_structure(lambda s: dataclasses.replace(s, shape=(size, *s.shape[1:])) if s.shape else s, specs)


def could_be_batch(specs: Any) -> bool:
    """Whether all leaves have a first dimension, and agree on it."""
    shapes = [spec.shape for spec in nest.flatten(specs)]
    return bool(shapes) and all(shapes) and len({shape[0] for shape in shapes} - {None}) <= 1


def looks_batched(specs: Any) -> bool:
    """A guess from shapes alone, for data that does not say whether its elements are batches."""
    if not could_be_batch(specs):
        return False
    leaves = nest.flatten(specs)
    ranks = {len(spec.shape) for spec in leaves}
    if ranks == {1}:
        # Columns of a table or lines of text, as opposed to one vector or one sequence of tokens.
        table = len(leaves) > 2 and all(spec.shape[0] is None for spec in leaves)
        return table or any(spec.dtype.kind == "O" for spec in leaves)
    if 1 in ranks:
        return True
    shape = leaves[0].shape
    if shape[0] is None and shape[1] is not None:
        return True
    one_image = (len(shape) == 3 and shape[2] in IMAGE_CHANNELS) or (
        len(shape) == 2 and shape[0] == shape[1] is not None
    )
    return not one_image


def spec_of_value(value: Any) -> Spec:
    layout: Layout = "dense"
    if elements.is_ragged(value):
        layout = "ragged"
    elif elements.is_sparse(value) or elements.is_scipy_sparse(value):
        layout = "sparse"
    return Spec(elements.shape_of(value), value.dtype, layout=layout)


def _common_spec(*values: Any) -> Spec:
    first = spec_of_value(values[0])
    shapes = [shape for shape in map(elements.shape_of, values) if len(shape) == len(first.shape)]
    shape = tuple(sizes[0] if len(set(sizes)) == 1 else None for sizes in zip(*shapes, strict=True))
    return dataclasses.replace(first, shape=shape)
