"""Tagging datasets as they are built, since a finished one keeps neither its call site nor its inner datasets."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf
from tensorflow.python.data.ops import dataset_ops

from dsource.profiling.callsites import CallSite

_SITE = "_dsource_site"
_BUILT_IN_GRAPH = "_dsource_datasets"


@contextlib.contextmanager
def tagging_datasets(current_site: Callable[[], CallSite | None]) -> Iterator[None]:
    original = dataset_ops.DatasetV2.__init__

    @functools.wraps(original)
    def init(self: Any, variant_tensor: Any) -> None:
        original(self, variant_tensor)
        set_site(self, current_site())
        if tf.is_symbolic_tensor(variant_tensor):
            graph = variant_tensor.graph
            setattr(graph, _BUILT_IN_GRAPH, [*getattr(graph, _BUILT_IN_GRAPH, []), self])

    dataset_ops.DatasetV2.__init__ = init
    try:
        yield
    finally:
        dataset_ops.DatasetV2.__init__ = original


def site_of(dataset: tf.data.Dataset) -> CallSite | None:
    return vars(dataset).get(_SITE)


def set_site(dataset: tf.data.Dataset, site: CallSite | None) -> None:
    vars(dataset)[_SITE] = site


def returned_dataset(graph: Any) -> tf.data.Dataset | None:
    """The dataset that a traced function returns, if it was built there while datasets were being tagged."""
    tensor = graph.outputs[0]
    while tensor.op.type == "Identity":
        tensor = tensor.op.inputs[0]
    built = getattr(graph, _BUILT_IN_GRAPH, [])
    return next((dataset for dataset in reversed(built) if dataset._variant_tensor is tensor), None)
