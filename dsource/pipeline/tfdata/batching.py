"""Running a per-example function on a whole batch, and proving from its graph that each row gets the same result."""

import re
from collections.abc import Callable, Iterator, Sequence

import tensorflow as tf
from tensorflow.python.data.util import nest
from tensorflow.python.ops.parallel_for import pfor

from dsource.nest import Element, Specs
from dsource.patches import patched
from dsource.pipeline.tfdata.components import arguments_of, call_flat, flat_function, results_of
from dsource.pipeline.tfdata.functions import TracedFunction

_ELEMENTWISE = re.compile(
    r"Identity|EnsureShape|Cast|Add(V2)?|Sub|Mul|(Real|Floor|Truncate)?Div|DivNoNan|FloorMod|Pow|Maximum|Minimum"
    r"|SquaredDifference|(Not)?Equal|(Less|Greater)(Equal)?|Logical(And|Or|Not)|SelectV2|ClipByValue|Abs|Neg|Sign"
    r"|Square|Sqrt|Rsqrt|Exp|Expm1|Log|Log1p|Sin|Cos|Tanh|Sigmoid|Relu|Floor|Ceil|Round|Is(Nan|Inf|Finite)"
)
# Ops that treat the rows of one input alike, by that input's index. tf.vectorized_map loops over all but the last two.
_ROW_INPUT = {
    **dict.fromkeys(("DecodeRaw", "StringToNumber", "StringToHashBucketFast", "StringLower", "StringStrip"), 0),
    **dict.fromkeys(("StringLength", "StaticRegexReplace", "StaticRegexFullMatch"), 0),
    "LookupTableFindV2": 1,
    "ParseExampleV2": 0,
    "OneHot": 0,
}
# Given a batch's shape, or under tf.vectorized_map, these give every row its own draw.
DRAWS_PER_ROW = frozenset({"RandomUniform", "RandomUniformInt", "RandomStandardNormal", "TruncatedNormal"})
_RESIZE = re.compile(r"Resize(Bilinear|NearestNeighbor|Bicubic|Area)")
_CALLS = ("PartitionedCall", "StatefulPartitionedCall", "If", "StatelessIf")


def stackable_arguments(function: TracedFunction, stackable_results: Sequence[bool]) -> list[bool] | None:
    """Return which arguments have one shape in a batch, given the results that do. None if an inner value may not."""
    arguments, results = arguments_of(function), results_of(function)
    known = {tensor.name for tensor, stackable in zip(results, stackable_results, strict=True) if stackable}
    if not _values_stack(function.concrete.graph, arguments, known):
        return None
    return [_stacks(argument, known) for argument in arguments]


def ops_to_adapt(function: TracedFunction) -> list[tf.Operation] | None:
    """Return the reshapes that alone keep it from treating a leading axis as rows. None if other ops do too."""
    graph, reshapes = function.concrete.graph, []
    on_rows = dict(_ops_on_rows(graph, arguments_of(function)))
    for op, from_rows in on_rows.items():
        if op.type == "Reshape" and from_rows == [0] and op.outputs[0].shape.is_fully_defined():
            reshapes.append(op)
        elif not _keeps_rows_apart(op, from_rows):
            return None
    shares_a_draw = any(op.type in DRAWS_PER_ROW and op not in on_rows for op in graph.get_operations())
    if shares_a_draw or not function.op_types.isdisjoint(_CALLS):
        return None
    return reshapes


def vectorized(function: TracedFunction, batch_spec: Specs, *, as_by_hand: bool = False) -> Callable[..., Element]:
    """Return the function under tf.vectorized_map. `as_by_hand` also batches the ops that it would loop over."""
    converters = {}
    if as_by_hand:
        converters = dict.fromkeys([*_ROW_INPUT, "ResizeBilinear", "ResizeNearestNeighbor"], _on_whole_batch)

    def on_batch(tensors: list[tf.Tensor]) -> Element:
        with patched(pfor, "_pfor_converter_registry", converters | pfor._pfor_converter_registry):
            results = tf.vectorized_map(lambda row: call_flat(function, row), tensors, warn=False)
        for result, row in zip(results, results_of(function), strict=True):
            result.set_shape(tensors[0].shape[:1].concatenate(row.shape))
        return nest.pack_sequence_as(function.wrapper.output_structure, results)

    return flat_function(on_batch, batch_spec)


def _on_whole_batch(call: "pfor._PforInput") -> list["pfor.WrappedTensor"]:
    inputs = [wrapped.t for wrapped in call.inputs]
    is_resize = _RESIZE.fullmatch(call.op_type)
    if is_resize:  # tf.image.resize has made each image a batch of one.
        inputs[0] = inputs[0][:, 0]
    op = pfor._create_op(call.op_type, inputs, [out.dtype for out in call.outputs], attrs=call.op.node_def.attr)
    if is_resize:
        return [pfor.wrap(op.outputs[0][:, None], True)]
    return [pfor.wrap(output, True) for output in op.outputs]


def _ops_on_rows(graph: tf.Graph, arguments: Sequence[tf.Tensor]) -> Iterator[tuple[tf.Operation, list[int]]]:
    """Yield each op that depends on the element, with the indices of the inputs that do."""
    names = {argument.name for argument in arguments}
    for op in graph.get_operations():
        from_rows = [index for index, tensor in enumerate(op.inputs) if tensor.name in names]
        if from_rows:
            names.update(output.name for output in op.outputs)
            yield op, from_rows


def _keeps_rows_apart(op: tf.Operation, from_rows: list[int]) -> bool:
    if _ELEMENTWISE.fullmatch(op.type):
        # Broadcasting aligns the last axes, so a row of lower rank would meet the wrong ones in a batch.
        rank = op.outputs[0].shape.rank
        others = [tensor for index, tensor in enumerate(op.inputs) if index not in from_rows]
        if rank is None:
            return len(from_rows) == 1 and all(tensor.shape.rank == 0 for tensor in others)
        return all(op.inputs[index].shape.rank == rank for index in from_rows)
    if op.type == "Shape":
        return all(reader.type in DRAWS_PER_ROW for reader in op.outputs[0].consumers())
    if op.type in DRAWS_PER_ROW:
        return from_rows == [0] and op.inputs[0].op.type == "Shape"
    if op.type == "OneHot" and op.get_attr("axis") != -1:
        return False
    if op.type == "ParseExampleV2" and (op.get_attr("num_sparse") or op.get_attr("ragged_value_types")):
        return False
    is_part_of_resize = op.type in ("ExpandDims", "Squeeze") and re.search(r"(^|/)resize(_\d+)?/\w+$", op.name)
    if is_part_of_resize or _RESIZE.fullmatch(op.type):
        return from_rows == [0]
    return from_rows == [_ROW_INPUT.get(op.type)]


def _values_stack(graph: tf.Graph, arguments: Sequence[tf.Tensor], known: set[str]) -> bool:
    for op, _ in _ops_on_rows(graph, arguments):
        if op.type in ("While", "StatelessWhile", "Case", "StatelessCase"):
            return False
        if not all(_stacks(output, known) for output in op.outputs if output.consumers() or output.name in known):
            return False
        bodies = [value.func.name for value in op.node_def.attr.values() if value.func.name and op.type in _CALLS]
        for body in (graph._get_function(name).graph for name in bodies):
            if not _values_stack(body, body.inputs, set()):
                return False
    return True


def _stacks(tensor: tf.Tensor, known: set[str]) -> bool:
    """Return whether its shape is static, or follows from the shape of a later value that stacks."""
    if tensor.shape.is_fully_defined() or tensor.name in known:
        return True
    for op in tensor.consumers():
        others_are_scalars = all(other is tensor or other.shape.rank == 0 for other in op.inputs)
        if _ELEMENTWISE.fullmatch(op.type) and others_are_scalars and _stacks(op.outputs[0], known):
            return True
        if op.type == "Reshape" and tensor.shape.rank == 1 and _is_static(op.inputs[1]):
            return True
    return False


def _is_static(shape: tf.Tensor) -> bool:
    value = tf.get_static_value(shape)
    return value is not None and bool((value >= 0).all())
