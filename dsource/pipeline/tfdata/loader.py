"""A Dataset as a Loader."""

import contextlib
import functools
from dataclasses import dataclass

import tensorflow as tf

from dsource.errors import DsourceError
from dsource.infer import spec_stated_by
from dsource.nest import Specs
from dsource.pipeline.loader import Loader, Workspace
from dsource.pipeline.tfdata import stalls
from dsource.pipeline.tfdata.guard import copier_for
from dsource.pipeline.tfdata.stage import TfStage, read_pipeline


class TfLoader(Loader):
    original: tf.data.Dataset
    blocks_interrupts = True

    def __init__(self, dataset: tf.data.Dataset, workspace: Workspace) -> None:
        self.original = dataset
        self.copier = copier_for(workspace)
        # The graph in which to look for a stall or an error, for one who reads a copy with other stages.
        self.running: TfStage | None = None
        self._workspace = workspace
        self._variables: list[SavedVariable] = []

    @functools.cached_property
    def root(self) -> TfStage:
        root = read_pipeline(self.original)
        for stage in root.walk():
            if stage.effects.writes_variables or stage.effects.draws_in_sequence:
                self._variables += save_variables(stage)
        return root

    def copy(self) -> tf.data.Dataset:
        return self.copier.copy(self.root, copies=self._workspace.copies)

    def stated_spec(self) -> Specs | None:
        return spec_stated_by(self.original)

    def diagnose_stall(self) -> str:
        return stalls.diagnose_stall(self.running or self.root)

    def explain(self, error: Exception) -> DsourceError:
        return stalls.pipeline_error(self.running or self.root, error)

    def restore(self) -> None:
        for variable in self._variables:
            variable.restore()


@dataclass(frozen=True, eq=False)
class SavedVariable:
    handle: tf.Tensor
    value: tf.Tensor

    def restore(self) -> None:
        tf.raw_ops.AssignVariableOp(resource=self.handle, value=self.value)


def save_variables(stage: TfStage) -> list[SavedVariable]:
    """Return the present values of the variables that the stage's functions use."""
    saved = []
    for function in stage.functions:
        for handle in function.captured(tf.resource):
            contents = getattr(handle._handle_data, "shape_and_type", [])
            if len(contents) == 1:
                with contextlib.suppress(tf.errors.OpError):  # Another kind of resource.
                    value = tf.raw_ops.ReadVariableOp(resource=handle, dtype=tf.as_dtype(contents[0].dtype))
                    saved.append(SavedVariable(handle, value))
    return saved
