"""What the features that a map returns are computed from."""

from typing import Any

import tensorflow as tf

from dsource import elements, nest
from dsource.pipeline.tfdata.functions import PYTHON_OPS
from dsource.pipeline.tfdata.stage import Stage
from dsource.profiling.tfdata.randomness import is_random_op

_CALLS = {"If", "StatelessIf", "While", "StatelessWhile", "Case", "StatelessCase"}
_CALLS |= {"PartitionedCall", "StatefulPartitionedCall"}
_LOADS = {"ReadFile", "GatherV2", "GatherNd", "ResourceGather", *PYTHON_OPS}


def features_use_draws(stage: Stage) -> bool:
    """Whether random numbers may reach the features, and not only a label, a weight or a key for splitting."""
    return any(op.type in _CALLS or (is_random_op(op.type) and op.type != "RandomShuffle") for op in _ancestors(stage))


def features_use_data(stage: Stage) -> bool:
    """Whether the features are computed from data, as opposed to being made up from an index or from nothing."""
    return any(op.type in _LOADS or _is_data_argument(op) or _slices_a_table(op) for op in _ancestors(stage))


def _ancestors(stage: Stage) -> set[Any]:
    assert stage.function
    features = nest.flatten(elements.unpack(stage.dataset.element_spec)[0])
    waiting = [tensor.op for tensor in stage.function.concrete.graph.outputs[: len(features)]]
    found = set()
    while waiting:
        op = waiting.pop()
        if op not in found and not _multiplies_by_zero(op):
            found.add(op)
            waiting += [tensor.op for tensor in op.inputs]
    return found


def _multiplies_by_zero(op: Any) -> bool:
    """Noise of strength 0 is how one function often serves both training and evaluation."""
    scalars = (tensor for tensor in op.inputs if tensor.shape.rank == 0)
    return op.type == "Mul" and any(tf.get_static_value(tensor) == 0 for tensor in scalars)


def _is_data_argument(op: Any) -> bool:
    if op.type != "Placeholder":
        return False
    tensor = op.outputs[0]
    return tensor.dtype != tf.resource and not (tensor.dtype.is_integer and tensor.shape.rank == 0)


def _slices_a_table(op: Any) -> bool:
    return op.type == "StridedSlice" and (op.inputs[0].shape.rank or 0) > 1
