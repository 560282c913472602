"""Where values come from and go: what a map's features are computed from, and who else reads a cache."""

import tensorflow as tf

from dsource import elements, nest
from dsource.pipeline.lengths import demand_on
from dsource.pipeline.tfdata.functions import PYTHON_OPS, RANDOM_OPS
from dsource.pipeline.tfdata.hooks import watched_datasets
from dsource.pipeline.tfdata.stage import TfStage
from dsource.variables import reachable, user_namespaces

_CALLS = {"If", "StatelessIf", "While", "StatelessWhile", "Case", "StatelessCase"}
_CALLS |= {"PartitionedCall", "StatefulPartitionedCall"}
_LOADS = {"ReadFile", "GatherV2", "GatherNd", "ResourceGather", *PYTHON_OPS}


def draws_alter_data(stage: TfStage) -> bool:
    """Return whether a map's random numbers may reach features that it computes from data.

    Noise in a label or a weight does not count, and nor do features that are made up from an index or from nothing.
    """
    ops = _ops_behind_features(stage)
    return any(map(_may_draw, ops)) and any(map(_brings_data, ops))


def has_other_readers(root: TfStage, cache: TfStage) -> bool:
    """Return whether a cache that `root` reads only in part has another reader, such as a split's other half."""
    limiter = demand_on(root, cache).limiter
    if limiter is None:
        return False
    own = {id(stage.dataset) for stage in root.walk()}
    shared = {id(stage.dataset) for stage in limiter.path_to(cache)[1:]}
    others = (other for other in _users_datasets() if id(other) not in own)
    return any(not shared.isdisjoint(map(id, vars(other).values())) for other in others)


def _users_datasets() -> list[tf.data.Dataset]:
    """Return those that dsource saw being built or that the user's variables hold, and all that feed them."""
    waiting = [*watched_datasets.values(), *reachable(user_namespaces())]
    found = {}
    while waiting:
        value = waiting.pop()
        # Not `isinstance`, which would wake lazy modules and proxies.
        if type.__subclasscheck__(tf.data.Dataset, type(value)) and id(value) not in found:
            found[id(value)] = value
            waiting += vars(value).values()
    return list(found.values())


def _ops_behind_features(stage: TfStage) -> set[tf.Operation]:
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


def _multiplies_by_zero(op: tf.Operation) -> bool:
    """Noise of strength 0 is how one function often serves both training and evaluation."""
    scalars = (tensor for tensor in op.inputs if tensor.shape.rank == 0)
    return op.type == "Mul" and any(tf.get_static_value(tensor) == 0 for tensor in scalars)


def _may_draw(op: tf.Operation) -> bool:
    return op.type in _CALLS or (op.type != "RandomShuffle" and bool(RANDOM_OPS.search(op.type)))


def _brings_data(op: tf.Operation) -> bool:
    if op.type == "Placeholder":
        argument = op.outputs[0]
        is_index = argument.dtype.is_integer and argument.shape.rank == 0
        return argument.dtype != tf.resource and not is_index
    if op.type == "StridedSlice":
        return (op.inputs[0].shape.rank or 0) > 1
    return op.type in _LOADS
