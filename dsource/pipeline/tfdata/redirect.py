"""Sending a pipeline's writes elsewhere by editing its serialized graph.

This reaches what rebuilding stage by stage cannot: a cache inside an interleave's function, in a dataset that a
function closes over, or ahead of a stage that dsource does not know.
"""

import copy
from collections.abc import MutableSequence
from pathlib import Path

import tensorflow as tf
from tensorflow.core.framework.graph_pb2 import GraphDef
from tensorflow.core.framework.node_def_pb2 import NodeDef
from tensorflow.python.data.ops.options import ExternalStatePolicy

from dsource.pipeline.tfdata.hooks import set_site, site_of
from dsource.pipeline.tfdata.rebuild import with_spec
from dsource.pipeline.tfdata.stage import unwrap

# Each with the position of the path among its inputs.
WRITING_OPS = {"CacheDataset": 1, "CacheDatasetV2": 1, "SnapshotDataset": 1, "SnapshotDatasetV2": 1, "WriteFile": 0}


def redirected(dataset: tf.data.Dataset, prefix: str, *, keep_under: Path, in_memory: bool = False) -> tf.data.Dataset:
    """Return a twin that writes to paths which start with `prefix`, or `dataset` itself if it writes no file.

    `in_memory` turns unfinished file caches into ones in memory, which several readers can use at once.
    """
    serialized = dataset._as_serialized_graph(external_state_policy=ExternalStatePolicy.IGNORE)
    graph = GraphDef.FromString(serialized.numpy())
    if not graph.node:
        raise ValueError("It holds more than 2 GB of arrays.")
    paths = _Paths(prefix, keep_under, in_memory)
    bodies = [function.node_def for function in graph.library.function]
    is_changed = paths.redirect_constants(graph.node)
    for body in bodies:
        is_changed |= paths.redirect_computed(body)
    if not is_changed:
        return dataset
    graph.library.function.extend(paths.used_functions())

    # The Python object keeps the stages that a profile names, and the callbacks that the graph refers to.
    twin = copy.copy(unwrap(dataset))
    twin._variant_tensor_attr = tf.raw_ops.DatasetFromGraph(graph_def=graph.SerializeToString())
    twin = with_spec(twin, dataset.element_spec)
    set_site(twin, site_of(dataset))
    return twin


class _Paths:
    """Graph functions that give each path its stand-in, for the paths that a pipeline computes as it runs."""

    def __init__(self, prefix: str, keep_under: Path, in_memory: bool) -> None:
        self._in_memory = in_memory
        self._prefix = prefix
        self._keep_under = str(keep_under)
        self._used: dict[str, tf.types.experimental.ConcreteFunction] = {}

    def redirect_constants(self, nodes: MutableSequence[NodeDef]) -> bool:
        """Change the paths of the outer stages, which are constants. Return whether there were any to change."""
        by_name = {node.name: node for node in nodes}
        is_changed = False
        for node in nodes:
            if node.op in WRITING_OPS:
                value = by_name[node.input[WRITING_OPS[node.op]].partition(":")[0]].attr["value"].tensor
                path = tf.make_ndarray(value).item()
                new_path = self._new_path(node.op, tf.constant(path)).numpy()
                value.CopyFrom(tf.make_tensor_proto(new_path))
                is_changed |= new_path != path
        return is_changed

    def redirect_computed(self, body: MutableSequence[NodeDef]) -> bool:
        """Put a call before each path in a function's body. Return whether any op there writes."""
        positions = dict(WRITING_OPS)
        if any(node.op == "WriteFile" for node in body):
            positions["ReadFile"] = 0  # It may read back what it wrote.
        users = [node for node in body if node.op in positions]
        for node in users:
            function = self._function_for(node.op).function_def.signature
            path = node.input[positions[node.op]]
            earlier_ops = [name for name in node.input if name.startswith("^")]
            call = NodeDef(name=f"{node.name}/dsource_path", op=function.name, input=[path, *earlier_ops])
            body.append(call)
            node.input[positions[node.op]] = f"{call.name}:{function.output_arg[0].name}:0"
        return bool(users)

    def used_functions(self) -> list[object]:
        return [function.function_def for function in self._used.values()]

    def _function_for(self, op: str) -> tf.types.experimental.ConcreteFunction:
        if op not in self._used:
            function = tf.function(lambda path: self._new_path(op, path), autograph=False)
            self._used[op] = function.get_concrete_function(tf.TensorSpec((), tf.string))
        return self._used[op]

    def _new_path(self, op: str, path: tf.Tensor) -> tf.Tensor:
        stand_in = self._prefix + tf.strings.as_string(tf.strings.to_hash_bucket_fast(path, 2**62))
        if op == "ReadFile":
            return tf.where(_exists(stand_in), stand_in, path)
        keeps = tf.strings.substr(path, 0, len(self._keep_under.encode())) == self._keep_under
        if op.startswith("Cache"):
            # No name means a cache in memory, and a finished one is only read.
            keeps |= (path == "") | _exists(path + ".index")
            if self._in_memory:
                stand_in = tf.constant("")
        return tf.where(keeps, path, stand_in)


def _exists(path: tf.Tensor) -> tf.Tensor:
    return tf.size(tf.io.matching_files(path)) > 0
