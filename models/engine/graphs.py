"""Which ops of a traced graph depend on which."""

from collections.abc import Iterable, Iterator

import tensorflow as tf

SHAPE_ONLY = frozenset({"Shape", "ShapeN", "Size", "Rank", "VariableShape", "ZerosLike", "OnesLike"})
# What `tf.custom_gradient` leaves in a graph.
CUSTOM_GRADIENT = "IdentityN"
# `tf.py_function`, which can give a gradient for its latest call only.
EAGER_PYTHON = "EagerPyFunc"


def is_random(op: tf.Operation) -> bool:
    return any(word in op.type for word in ("Random", "TruncatedNormal", "Multinomial", "StatefulUniform", "Rng"))


def upstream(tensors: Iterable[tf.Tensor], *, stop_at: frozenset[str] = frozenset()) -> set[tf.Operation]:
    found: set[tf.Operation] = set()
    pending = [tensor.op for tensor in tensors]
    while pending:
        op = pending.pop()
        if op not in found and op.type not in stop_at:
            found.add(op)
            pending.extend(tensor.op for tensor in op.inputs)
    return found


def downstream(tensors: Iterable[tf.Tensor], *, stop_at: frozenset[str] = frozenset()) -> set[tf.Operation]:
    found = {tensor.op for tensor in tensors}
    pending = list(found)
    while pending:
        for op in (op for output in pending.pop().outputs for op in output.consumers()):
            if op not in found and op.type not in stop_at:
                found.add(op)
                pending.append(op)
    return found


def with_nested(ops: Iterable[tf.Operation]) -> Iterator[tf.Operation]:
    """The ops, and those of the functions, branches and loop bodies that they call."""
    for op in ops:
        yield op
        for graph in called_graphs(op):
            yield from with_nested(graph.get_operations())


def contains(graph: tf.Graph, op_type: str) -> bool:
    return any(op.type == op_type for op in with_nested(graph.get_operations()))


def called_graphs(op: tf.Operation) -> Iterator[tf.Graph]:
    if not op.type.endswith(("PartitionedCall", "While", "If", "Case")):
        return
    for attribute in op.node_def.attr.values():
        for name in filter(None, (attribute.func.name, *(function.name for function in attribute.list.func))):
            # Functions of TensorFlow 1's kind, such as those in the CTC loss, keep no graph.
            if hasattr(called := op.graph._get_function(name), "graph"):
                yield called.graph
