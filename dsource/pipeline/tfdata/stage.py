"""Reading a Dataset as a graph of stages."""

import functools
import inspect
import math
import re
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from dsource.pipeline.stage import Effects, Stage
from dsource.pipeline.tfdata.functions import TracedFunction
from dsource.pipeline.tfdata.hooks import site_of

# The kinds that are not just the name of their class in lower case.
_KIND_OF_CLASS = {
    "TensorSlice": "from_tensor_slices",
    "Tensor": "from_tensors",
    "Options": "with_options",
    "ParallelMap": "map",
    "ParallelBatch": "batch",
    "ParallelInterleave": "interleave",
    "DirectedInterleave": "sample_from_datasets",
    "TFRecord": "tfrecord",
}
_MAIN_FUNCTIONS = ("_map_func", "_predicate", "_next_func", "_scan_func", "_reduce_func")
_DETERMINISTIC = {"default": None, "true": True, "false": False}
# `enumerate` counts with a range that is about this long.
_AS_GOOD_AS_ENDLESS = 2**62


@dataclass(frozen=True, eq=False, kw_only=True)
class TfStage(Stage):
    """One tf.data node. Inside `inner`, its dataset is symbolic."""

    dataset: tf.data.Dataset
    functions: tuple[TracedFunction, ...] = ()

    @property
    def function(self) -> TracedFunction | None:
        return next(iter(self.functions), None)

    @property
    def node(self) -> tf.data.Dataset:
        """The dataset object that holds the stage's arguments."""
        return unwrap(self.dataset)

    @functools.cached_property
    def effects(self) -> Effects:
        if not self.inputs and yields_datasets(self.dataset):
            return Effects(hides_stages=True)
        return super().effects


def read_pipeline(dataset: tf.data.Dataset) -> TfStage:
    """Return the last stage of `dataset`. A dataset that is used twice appears as two stages."""
    node = unwrap(dataset)
    kind = kind_of(node)
    arguments = _scalar_arguments(node)
    functions = functions_of(node)
    inner = None
    if functions and kind != "snapshot" and (inner_dataset := functions[0].inner_dataset()) is not None:
        inner = read_pipeline(inner_dataset)
    return TfStage(
        kind=kind,
        # A wrapper may give the same tensors another meaning, as `ragged_batch` does.
        dataset=node if node.element_spec == dataset.element_spec else dataset,
        inputs=tuple(map(read_pipeline, node._inputs())),
        inner=inner,
        functions=functions,
        arguments=arguments,
        stated_length=stated_length(node),
        is_seeded=hasattr(node, "_seed2") and any(tf.get_static_value(seed) != 0 for seed in (node._seed, node._seed2)),
        is_finished=kind == "cache" and is_finished_cache(arguments.get("filename")),
        site=site_of(dataset),
    )


def unwrap(dataset: tf.data.Dataset) -> tf.data.Dataset:
    """Return the dataset that runs. Classes such as TFRecordDataset only hold another one."""
    for value in vars(dataset).values():
        if isinstance(value, tf.data.Dataset) and value._variant_tensor is dataset._variant_tensor:
            return unwrap(value)
    return dataset


def kind_of(node: tf.data.Dataset) -> str:
    name = re.sub(r"^_|Dataset(V\d)?$", "", type(node).__name__)
    return _KIND_OF_CLASS.get(name) or re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower()


def functions_of(node: tf.data.Dataset) -> tuple[TracedFunction, ...]:
    """Return the node's functions, with the one that does its main work first."""
    main = [vars(node)[name] for name in _MAIN_FUNCTIONS if name in vars(node)]
    wrappers = dict.fromkeys([*main, *node._functions()])
    return tuple(TracedFunction(wrapper) for wrapper in wrappers if hasattr(wrapper, "_func"))


def stated_length(dataset: tf.data.Dataset) -> float | None:
    if tf.is_symbolic_tensor(dataset._variant_tensor):
        return None
    with tf.init_scope():
        count = int(dataset.cardinality())
    if count == tf.data.UNKNOWN_CARDINALITY:
        return None
    if count == tf.data.INFINITE_CARDINALITY or count >= _AS_GOOD_AS_ENDLESS:
        return math.inf
    return count


def is_finished_cache(filename: object) -> bool:
    """Return whether a file cache is complete. tf.data writes its index last."""
    if not filename:
        return False
    return tf.io.gfile.exists(f"{filename}.index".encode(errors="surrogateescape"))


def yields_datasets(dataset: tf.data.Dataset) -> bool:
    return any(isinstance(spec, tf.data.DatasetSpec) for spec in tf.nest.flatten(dataset.element_spec))


def stored_arguments(node: tf.data.Dataset) -> dict[str, Any]:
    """Return the constructor's arguments, which tf.data keeps under the same names with a leading underscore."""
    names = inspect.signature(type(node).__init__).parameters
    found = {name: vars(node)[f"_{name}"] for name in names if f"_{name}" in vars(node)}
    if isinstance(found.get("deterministic"), str):
        found["deterministic"] = _DETERMINISTIC[found["deterministic"]]
    if "rerandomize_each_iteration" in names:
        found["rerandomize_each_iteration"] = node._rerandomize
    return found


def as_scalar(value: object) -> bool | int | float | str | None:
    """Return a number, flag or text as Python's own type. None for anything else, or if it is not known yet."""
    if isinstance(value, tf.Tensor) and value.shape.rank == 0 and value.dtype not in (tf.variant, tf.resource):
        value = tf.get_static_value(value)
        if hasattr(value, "item"):
            value = value.item()
    if isinstance(value, bytes):
        return value.decode(errors="surrogateescape")
    if isinstance(value, bool | int | float | str):
        return value
    return None


def _scalar_arguments(node: tf.data.Dataset) -> dict[str, bool | int | float | str]:
    scalars = {name: as_scalar(value) for name, value in stored_arguments(node).items()}
    return {name: value for name, value in scalars.items() if value is not None}
