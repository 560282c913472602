"""Watching datasets being built, since a finished one keeps neither its line nor its inner datasets.

Nothing here imports TensorFlow, because a script may set it up first, or never use it.
"""

from __future__ import annotations

import contextlib
import functools
import sys
import threading
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

import wrapt

from dsource.elements import is_a
from dsource.nest import Element
from dsource.pipeline.sites import CallSite, SiteFinder

if TYPE_CHECKING:
    import tensorflow as tf

_SITE = "_dsource_site"
_BUILT_IN_GRAPH = "_dsource_datasets"


@contextlib.contextmanager
def patched(owner: object, name: str, replacement: object) -> Iterator[None]:
    """Replace an attribute of a module or class inside the block."""
    original = getattr(owner, name)
    setattr(owner, name, replacement)
    try:
        yield
    finally:
        setattr(owner, name, original)


class TensorFlowPatch:
    """A patch that is in place while any `applied` block is open, from the moment that TensorFlow is imported."""

    def __init__(self, patch: Callable[[], contextlib.AbstractContextManager[None]]) -> None:
        self._patch = patch
        self._undo = contextlib.ExitStack()
        self._lock = threading.RLock()
        self._open_blocks = 0
        self._awaits_import = False

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        with self._lock:
            self._open_blocks += 1
            is_importable = sys.modules.get("tensorflow", True) is not None
            if self._open_blocks == 1 and is_importable and not self._awaits_import:
                self._awaits_import = True
                wrapt.register_post_import_hook(self._apply, "tensorflow")
        try:
            yield
        finally:
            with self._lock:
                self._open_blocks -= 1
                if not self._open_blocks:
                    self._undo.close()

    def _apply(self, _tensorflow: object) -> None:
        with self._lock:
            self._awaits_import = False
            if self._open_blocks:
                self._undo.enter_context(self._patch())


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

    return patched(tf.data.Dataset, "__init__", init)


_finder = SiteFinder()
_tagging = TensorFlowPatch(_tagging_datasets)


@contextlib.contextmanager
def watch_call_sites() -> Iterator[None]:
    """Tag every Dataset that is built inside the block with its CallSite."""
    with _finder.below(sys._getframe(2)), _tagging.applied():
        yield


def undistributed(data: Element) -> Element:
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
