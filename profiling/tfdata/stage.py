"""A Dataset read as a tree of stages."""

import inspect
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from dsource.profiling.callsites import CallSite
from dsource.profiling.tfdata.construction import site_of
from dsource.profiling.tfdata.functions import StageFunction

_KINDS = {
    "TensorSlice": "from_tensor_slices",
    "Tensor": "from_tensors",
    "Options": "with_options",
    "ParallelMap": "map",
    "ParallelBatch": "batch",
    "ParallelInterleave": "interleave",
    "DirectedInterleave": "sample_from_datasets",
    "TFRecord": "tfrecord",
}
_FUNCTION_ATTRIBUTES = ("_map_func", "_predicate", "_next_func", "_scan_func", "_reduce_func")
_DETERMINISTIC = {"default": None, "true": True, "false": False}


@dataclass(frozen=True, eq=False)
class Stage:
    """One tf.data node. A call such as `from_generator` builds several, which share a `site`."""

    kind: str  # the Dataset method, such as `map` (parallel or not), `shuffle` or `cache`
    dataset: tf.data.Dataset  # the pipeline up to and including this stage; symbolic inside `inner`
    inputs: tuple["Stage", ...]
    inner: "Stage | None"  # what the function of an interleave or flat_map builds
    function: StageFunction | None
    arguments: dict[str, Any]  # its scalar arguments by their public names, such as `buffer_size`
    site: CallSite | None

    def walk(self, *, inner: bool = False) -> Iterator["Stage"]:
        """This stage and all that feed it, in the order that data flows."""
        for stage in self.inputs:
            yield from stage.walk(inner=inner)
        if inner and self.inner:
            yield from self.inner.walk(inner=True)
        yield self

    def path_to(self, target: "Stage") -> list["Stage"]:
        """The stages from this one up to `target`, both included; empty if it does not feed this one."""
        if self is target:
            return [self]
        feeders = (*self.inputs, *([self.inner] if self.inner else []))
        return next(([self, *path] for stage in feeders if (path := stage.path_to(target))), [])

    @property
    def node(self) -> tf.data.Dataset:
        """The dataset object that holds the stage's arguments."""
        return _unwrap(self.dataset)

    @property
    def length(self) -> int:
        """The number of elements, or tf.data's INFINITE_CARDINALITY or UNKNOWN_CARDINALITY."""
        if tf.is_symbolic_tensor(self.dataset._variant_tensor):
            return int(tf.data.UNKNOWN_CARDINALITY)
        return int(self.dataset.cardinality())


def read_pipeline(dataset: tf.data.Dataset) -> Stage:
    """The last stage of `dataset`. A dataset that is used twice appears as two stages."""
    site = site_of(dataset)
    as_given, dataset = dataset, _unwrap(dataset)
    name = re.sub(r"^_|Dataset(V\d)?$", "", type(dataset).__name__)
    wrapper = next((vars(dataset)[key] for key in _FUNCTION_ATTRIBUTES if key in vars(dataset)), None)
    function = StageFunction(wrapper) if hasattr(wrapper, "_func") else None
    inner = function.inner_dataset() if function else None
    return Stage(
        kind=_KINDS.get(name) or re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower(),
        # A wrapper may give the same tensors another meaning, as `ragged_batch` does.
        dataset=dataset if dataset.element_spec == as_given.element_spec else as_given,
        inputs=tuple(read_pipeline(feeder) for feeder in dataset._inputs()),
        inner=read_pipeline(inner) if inner is not None else None,
        function=function,
        arguments=_scalar_arguments(dataset),
        site=site,
    )


def stored_arguments(dataset: tf.data.Dataset) -> dict[str, Any]:
    """The constructor's arguments, which tf.data keeps under the same names with a leading underscore."""
    names = inspect.signature(type(dataset).__init__).parameters
    found = {name: vars(dataset)[f"_{name}"] for name in names if f"_{name}" in vars(dataset)}
    if isinstance(found.get("deterministic"), str):
        found["deterministic"] = _DETERMINISTIC[found["deterministic"]]
    return found


def _unwrap(dataset: tf.data.Dataset) -> tf.data.Dataset:
    """Classes such as TFRecordDataset only hold another dataset, which is the one that runs."""
    for value in vars(dataset).values():
        if isinstance(value, tf.data.Dataset) and value._variant_tensor is dataset._variant_tensor:
            return _unwrap(value)
    return dataset


def _scalar_arguments(dataset: tf.data.Dataset) -> dict[str, Any]:
    scalars = {}
    for name, value in stored_arguments(dataset).items():
        if isinstance(value, tf.Tensor) and value.shape.rank == 0 and value.dtype not in (tf.variant, tf.resource):
            value = tf.get_static_value(value)
            value = value.item() if hasattr(value, "item") else value
        if isinstance(value, bytes):
            value = value.decode(errors="surrogateescape")
        if isinstance(value, bool | int | float | str):
            scalars[name] = value
    return scalars
