"""Connecting a rehearsal to everything that tells it what a script does."""

import contextlib
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from types import FrameType

from dsource.patches import Function, Patches
from dsource.pipeline.loader import Workspace
from dsource.pipeline.tfdata.guard import guarded
from dsource.profiling.rehearsal import hooks
from dsource.profiling.rehearsal.any_trainer import LoaderLoops, StepWatcher
from dsource.profiling.rehearsal.own_loops import OwnLoops
from dsource.profiling.rehearsal.rehearsal import Rehearsal
from dsource.profiling.rehearsal.steps import watch_steps
from dsource.profiling.rehearsal.taps import watch_loaders
from dsource.profiling.rehearsal.trainers import hugging_face, keras_fit, lightning_fit, optuna_study


@contextlib.contextmanager
def watching(rehearsal: Rehearsal) -> Iterator[Callable[[int, FrameType], bool | None]]:
    """Tell the rehearsal what happens inside the block. Give a function that says if a thread is making a batch.

    The script reads twins of its Datasets. Its own would lock a file cache, or leave one that later passes for full.
    """
    own_loops = OwnLoops(rehearsal)
    steps = StepWatcher(rehearsal, own_loops.watch_again)

    def begin_capture(original: Function, /, *args: object, **kwargs: object) -> object:
        rehearsal.queued.stop_watching()  # A question to CUDA from any other thread would spoil the graph.
        return original(*args, **kwargs)

    with guarded(Workspace(Path(tempfile.mkdtemp()))), contextlib.closing(Patches()) as patches:
        hooks.listeners.append(own_loops)
        patches.callback(hooks.listeners.clear)
        patches.callback(rehearsal.finish)
        watch_loaders(patches, LoaderLoops(rehearsal).on_open)
        watch_steps(patches, steps.on_step)
        patches.wrap("torch:cuda.CUDAGraph.capture_begin", begin_capture)
        for trainer in (keras_fit, lightning_fit, hugging_face, optuna_study):
            trainer.watch(patches, rehearsal)
        yield steps.is_making_batch
