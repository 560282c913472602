"""Watching datasets being built, since a finished one keeps neither its line nor its inner datasets.

Nothing here imports TensorFlow, because a script may set it up first, or never use it.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import sys
import weakref
from collections.abc import Iterator
from typing import TYPE_CHECKING

from dsource.elements import is_a
from dsource.nest import Data, Element
from dsource.patches import SharedPatch, patched
from dsource.pipeline.construction import keep, watch_constructors
from dsource.pipeline.sites import CallSite, SiteFinder

if TYPE_CHECKING:
    import tensorflow as tf

_SITE = "_dsource_site"
_BUILT_IN_GRAPH = "_dsource_datasets"
# Those that were built while calls were watched, for as long as anything holds them.
watched_datasets: weakref.WeakValueDictionary[int, tf.data.Dataset] = weakref.WeakValueDictionary()


def _tagging_datasets() -> contextlib.AbstractContextManager[None]:
    import tensorflow as tf

    original = tf.data.Dataset.__init__

    @functools.wraps(original)
    def init(dataset: tf.data.Dataset, variant_tensor: tf.Tensor, *more: object, **options: object) -> None:
        original(dataset, variant_tensor, *more, **options)
        set_site(dataset, _finder.current_site())
        if tf.is_symbolic_tensor(variant_tensor):
            graph = variant_tensor.graph
            setattr(graph, _BUILT_IN_GRAPH, [*getattr(graph, _BUILT_IN_GRAPH, []), dataset])
        else:
            keep(dataset)
            watched_datasets[id(dataset)] = dataset

    return patched(tf.data.Dataset, "__init__", init)


def seeding_eager_ops() -> contextlib.AbstractContextManager[None]:
    """Give the same seeds in every process to shuffles and eager draws. A global seed would reach maps too."""
    import tensorflow as tf
    from tensorflow.python.framework import random_seed

    original, seeds = random_seed.get_seed, itertools.count(1)

    def get_seed(seed: int | None) -> tuple[int | None, int | None]:
        found = original(seed)
        if found[0] is None and tf.executing_eagerly():
            return original(next(seeds))
        return found

    return patched(random_seed, "get_seed", get_seed)


_finder = SiteFinder()
_tagging = SharedPatch(_tagging_datasets, once_imported="tensorflow")


@contextlib.contextmanager
def watch_call_sites() -> Iterator[None]:
    """Record the CallSite of every Dataset, and of every other library's loader, that is built inside the block."""
    with _finder.below(sys._getframe(2)), _tagging.applied(), watch_constructors():
        yield


def undistributed(data: Data) -> Element:
    """Return the Dataset that a distribution strategy has wrapped for its replicas, and any other data as it is."""
    if is_a(data, "tensorflow", "DistributedDataset"):
        return vars(data)["_original_dataset"]
    if is_a(data, "tensorflow", "DistributedDatasetsFromFunction"):
        return vars(data)["_datasets"][0]
    return data


def site_of(dataset: tf.data.Dataset) -> CallSite | None:
    return vars(dataset).get(_SITE)


def set_site(dataset: tf.data.Dataset, site: CallSite | None) -> None:
    vars(dataset)[_SITE] = site


def returned_dataset(graph: tf.Graph) -> tf.data.Dataset | None:
    """Return the dataset that a traced function returns, if it was built there while datasets were being tagged."""
    tensor = graph.outputs[0]
    while tensor.op.type == "Identity":
        tensor = tensor.op.inputs[0]
    for dataset in reversed(getattr(graph, _BUILT_IN_GRAPH, [])):
        if dataset._variant_tensor is tensor:
            return dataset
    return None
