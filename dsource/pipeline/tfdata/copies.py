"""Copies of a pipeline that are harmless to read.

Reading a Dataset fills its caches and snapshots, deletes the files of a cache that it leaves unfinished, and moves
its seeded shuffles on to their next order. A copy has stages of its own for all of those, and writes to a temporary
folder. What comes before the first such stage is shared with the original.
"""

import tempfile
import weakref
from collections.abc import Callable, Sequence
from pathlib import Path

import tensorflow as tf

from dsource.errors import DsourceError
from dsource.explain import summary
from dsource.pipeline.kinds import Holds
from dsource.pipeline.randomness import remembers_reads
from dsource.pipeline.tfdata.hooks import site_of
from dsource.pipeline.tfdata.rebuild import OpaqueStageError, can_rebuild, rebuild, restarted
from dsource.pipeline.tfdata.redirect import WRITING_OPS, redirected
from dsource.pipeline.tfdata.stage import (
    TfStage,
    as_scalar,
    functions_of,
    is_finished_cache,
    kind_of,
    unwrap,
    yields_datasets,
)

# Given a stage and the copies of its inputs, it returns what takes the stage's place, or None for the usual copy.
Edit = Callable[[TfStage, list[tf.data.Dataset]], tf.data.Dataset | None]
Copies = dict[tf.data.Dataset, tf.data.Dataset]


class Copier:
    """Makes copies that write under `folder` alone."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._harmless: weakref.WeakSet[tf.data.Dataset] = weakref.WeakSet()

    def copy(self, root: TfStage, edit: Edit | None = None, copies: Copies | None = None) -> tf.data.Dataset:
        """Return a copy of the pipeline up to `root`, with `edit` applied to each stage from the sources down.

        `copies` has the copies made so far, and gains the new ones: pipelines that share it share their stages.
        A stage that cannot be rebuilt raises OpaqueStageError if `edit` has changed what comes before it.
        """
        made = copies if copies is not None else {}
        edited: set[TfStage] = set()

        def make(stage: TfStage) -> tf.data.Dataset:
            if stage.is_finished:
                return stage.dataset
            if stage.dataset in made:
                if edit and made[stage.dataset] is not stage.dataset:
                    edited.add(stage)
                return made[stage.dataset]
            inputs = [make(feeder) for feeder in stage.inputs]
            dataset = edit(stage, inputs) if edit else None
            if dataset is not None:
                edited.add(stage)
            elif can_rebuild(stage) or edited.isdisjoint(stage.walk()):
                dataset = self.copy_stage(stage, inputs)
            else:
                raise OpaqueStageError(stage)
            made[stage.dataset] = dataset
            return dataset

        return make(root)

    def copy_stage(self, stage: TfStage, inputs: Sequence[tf.data.Dataset], **changes: object) -> tf.data.Dataset:
        """Return one stage on harmless `inputs`, with some arguments changed. It is the original, if that will do."""
        if stage.kind == "random" and remembers_reads(stage):
            return restarted(stage)
        has_new_inputs = any(new is not old.dataset for new, old in zip(inputs, stage.inputs, strict=True))
        dataset = stage.dataset
        if changes or (can_rebuild(stage) and (has_new_inputs or remembers_reads(stage))):
            dataset = rebuild(stage, inputs, **(self._own_files(stage) | changes))
        return self.without_writes(dataset)

    def unbuffered(self, root: TfStage) -> tf.data.Dataset | None:
        """Return a copy without shuffles, caches and prefetching, which starts at once. None if none can be made."""

        def leave_out_buffers(stage: TfStage, inputs: list[tf.data.Dataset]) -> tf.data.Dataset | None:
            if stage.traits.holds in (Holds.BUFFER, Holds.STORE):
                return inputs[0]
            return None

        try:
            return self.copy(root, leave_out_buffers)
        except OpaqueStageError:
            return None

    def new_path(self) -> str:
        """Return an unused name for a file cache or a snapshot."""
        return str(Path(tempfile.mkdtemp(dir=self.folder), "store"))

    def without_writes(self, dataset: tf.data.Dataset, *, in_memory: bool = False) -> tf.data.Dataset:
        """Return `dataset`, or a twin of it if something that cannot be rebuilt would write outside the folder."""
        writes = self._writes(dataset)
        if writes is not False:
            try:
                dataset = redirected(dataset, self.new_path(), keep_under=self.folder, in_memory=in_memory)
            except (tf.errors.OpError, ValueError) as error:
                if writes:
                    raise _cannot_copy(dataset, error) from error
        self.trust(dataset)
        return dataset

    def for_users_code(self, dataset: tf.data.Dataset) -> tf.data.Dataset:
        """Return `without_writes(dataset)`, unless it calls `write_file`: the user's code reads that one to save."""
        if dataset not in self._harmless and _calls_write_file(dataset):
            return dataset
        return self.without_writes(dataset)

    def trust(self, dataset: tf.data.Dataset) -> None:
        """Record that reading `dataset` writes none of the user's files."""
        self._harmless.add(dataset)

    def _own_files(self, stage: TfStage) -> dict[str, object]:
        if stage.kind == "snapshot":
            return {"path": self.new_path()}
        if stage.kind == "cache" and stage.arguments.get("filename") != "":
            return {"filename": self.new_path()}
        return {}

    def _writes(self, dataset: tf.data.Dataset) -> bool | None:
        """Return whether reading may write outside the folder. None if only pipelines that cannot be seen might."""
        if dataset in self._harmless:
            return False
        node = unwrap(dataset)
        kind = kind_of(node)
        if kind == "cache" and is_finished_cache(as_scalar(node._filename)):
            return False
        if kind in ("cache", "snapshot"):
            path = as_scalar(vars(node).get("_filename", vars(node).get("_path")))
            if path != "" and not str(path).startswith(str(self.folder)):
                return True
        functions = functions_of(node)
        if any(function.op_types & WRITING_OPS.keys() for function in functions):
            return True
        verdicts = [self._writes(feeder) for feeder in node._inputs()]
        if any(verdicts):
            return True
        is_opaque_source = not verdicts and (kind == "variant" or yields_datasets(node))
        if None in verdicts or is_opaque_source or any(function.effects.hides_stages for function in functions):
            return None
        return False


def _calls_write_file(dataset: tf.data.Dataset) -> bool:
    node = unwrap(dataset)
    if any("WriteFile" in function.op_types for function in functions_of(node)):
        return True
    return any(map(_calls_write_file, node._inputs()))


def _cannot_copy(dataset: tf.data.Dataset, error: Exception) -> DsourceError:
    stage = TfStage(kind=kind_of(unwrap(dataset)), dataset=dataset, site=site_of(dataset))
    return DsourceError(
        f"Reading `{stage.called}` would write a cache or other files of yours, and it cannot be copied without them: "
        f"{summary(error)} Leave out the cache to look at this pipeline.{stage.quoted_line()}"
    )
