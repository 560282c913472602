"""Keeping the user's own code from filling a cache while dsource looks at its data.

A generator, a source's own `get_dummy_inputs` or a function that builds the data may read a Dataset that is nowhere in
the graph. Inside `guarded`, such a read gets a twin that writes to the temporary folder.
"""

from __future__ import annotations

import contextlib
import functools
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from dsource.patches import SharedPatch, patched
from dsource.pipeline.loader import Workspace

if TYPE_CHECKING:
    import tensorflow as tf

    from dsource.pipeline.tfdata.copies import Copier

_READING_METHODS = ("__iter__", "reduce", "get_single_element")
_copiers: weakref.WeakKeyDictionary[Workspace, Copier] = weakref.WeakKeyDictionary()


def copier_for(workspace: Workspace) -> Copier:
    from dsource.pipeline.tfdata.copies import Copier

    if workspace not in _copiers:
        _copiers[workspace] = Copier(workspace.folder)
    return _copiers[workspace]


class HarmlessTwins:
    """For each Dataset, one that writes only inside the workspace."""

    def __init__(self, workspace: Workspace) -> None:
        self._workspace = workspace
        self._twins: dict[tf.data.Dataset, tf.data.Dataset] = {}
        # A thread that was running already may be training for real. TensorFlow's own threads count as dummies.
        running = {thread for thread in threading.enumerate() if not isinstance(thread, threading._DummyThread)}
        self.bystanders = {thread.ident for thread in running - {threading.current_thread()} if thread.is_alive()}

    def harmless(self, dataset: tf.data.Dataset) -> tf.data.Dataset:
        import tensorflow as tf

        from dsource.pipeline.tfdata.untested import refuse_if_writing, why_stages_are_hidden

        if tf.is_symbolic_tensor(tf.data.experimental.to_variant(dataset)):
            return dataset
        if dataset not in self._twins:
            with tf.init_scope():
                if why_stages_are_hidden():
                    refuse_if_writing(dataset)
                    return dataset
                twin = copier_for(self._workspace).for_users_code(dataset)
            if twin is dataset:
                return dataset
            self._twins[dataset] = twin
        return self._twins[dataset]


_guards: list[HarmlessTwins] = []


@contextlib.contextmanager
def _reading_twins() -> Iterator[None]:
    import tensorflow as tf

    def on_twin(method: Callable[..., object]) -> Callable[..., object]:
        @functools.wraps(method)
        def wrapper(dataset: tf.data.Dataset, *args: object, **kwargs: object) -> object:
            for guard in reversed(_guards):
                if threading.get_ident() not in guard.bystanders:
                    return method(guard.harmless(dataset), *args, **kwargs)
            return method(dataset, *args, **kwargs)

        return tf.autograph.experimental.do_not_convert(wrapper)

    with contextlib.ExitStack() as patches:
        for name in _READING_METHODS:
            patches.enter_context(patched(tf.data.Dataset, name, on_twin(getattr(tf.data.Dataset, name))))
        yield


_patch = SharedPatch(_reading_twins, once_imported="tensorflow")


@contextlib.contextmanager
def guarded(workspace: Workspace) -> Iterator[None]:
    """Inside the block, no Dataset that this thread or a new one reads writes outside the workspace."""
    guard = HarmlessTwins(workspace)
    _guards.append(guard)
    try:
        with _patch.applied():
            yield
    finally:
        _guards.remove(guard)
