"""Tracing functions into graphs, running them on each example, and reading which ops depend on which."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeAlias

import tensorflow as tf
from tensorflow.python import pywrap_tfe
from tensorflow.python.eager import context
from tensorflow.python.ops.parallel_for import pfor
from tensorflow.python.util._pywrap_util_port import IsMklEnabled

from dsource.errors import DsourceError
from dsource.interpreter import collector_paused
from dsource.models.tensorflow.batches import leaves, with_leaves
from dsource.nest import Batch, Element

Traced: TypeAlias = tf.types.experimental.ConcreteFunction

SCALAR = tf.TensorSpec([], tf.float32)
SHAPE_ONLY = frozenset({"Shape", "ShapeN", "Size", "Rank", "VariableShape", "ZerosLike", "OnesLike"})
# What `tf.custom_gradient` leaves in a graph.
CUSTOM_GRADIENT = "IdentityN"
# `tf.py_function`, which can give a gradient for its latest call only.
EAGER_PYTHON = "EagerPyFunc"
# A probe can miss what these do on other data.
SIZED_BY_DATA = (
    *("Where", "Unique", "UniqueV2", "UniqueWithCounts", "DynamicPartition", "RaggedRange"),
    *("StringSplit", "StringSplitV2", "StringNGrams", "UnicodeDecode", "UnicodeDecodeWithOffsets"),
)
_KEPT_APART = "dsource_kept_apart"


def trace(function: Callable[..., Element], *signature: Element, jit_compile: bool = False) -> Traced:
    """Return a graph of its own for `function`."""
    traced = tf.function(lambda *nests: function(*nests), autograph=False, jit_compile=jit_compile or None)
    return traced.get_concrete_function(*signature)


def runs_on_eigen() -> bool:
    """Return whether graphs run on a CPU without oneDNN. Eigen's kernels suit any shape, and take every core."""
    return not IsMklEnabled() and not tf.config.list_logical_devices("GPU")


def optimizer_options(**settings: int) -> context.FunctionCallOptions:
    """Return the program's options for calling graphs, with these fields of their `RewriterConfig` changed."""
    current = context.context().function_call_options
    config = tf.compat.v1.ConfigProto.FromString(current.config_proto_serialized)
    for name, value in settings.items():
        setattr(config.graph_options.rewrite_options, name, value)
    return context.FunctionCallOptions(current.executor_type, config)


@contextlib.contextmanager
def called_with(options: context.FunctionCallOptions) -> Iterator[None]:
    """Apply the options to the graphs that this thread calls inside the block."""
    state = context.context()
    before, state.function_call_options = state.function_call_options, options
    try:
        yield
    finally:
        state.function_call_options = before


def in_isolation(function: Callable[[], None]) -> None:
    """Run eagerly and unobserved, even in mid-trace: graphs, tapes, strategies and scopes all belong to a thread."""

    def unoptimized() -> None:
        # Optimizing a graph takes longer than the few runs that planning makes of it.
        with called_with(optimizer_options(disable_meta_optimizer=True)):
            function()

    try:
        # Tracing makes many objects that stay alive, and Python would search them for garbage again and again.
        with collector_paused(), ThreadPoolExecutor(1) as pool:
            pool.submit(unoptimized).result()
    except tf.errors.OperatorNotAllowedInGraphError as error:
        raise DsourceError(
            "Per-example gradients trace the model and the loss into a graph, but Python code in them branches on or "
            f"iterates over a tensor. Use keras.ops.cond or keras.ops.where there.\n{error}"
        ) from error


@contextlib.contextmanager
def build_scope() -> Iterator[None]:
    """Enter `tf.init_scope`, except that tapes still record: a model's `call` may take a gradient of its own."""
    with tf.init_scope():
        pywrap_tfe.TFE_Py_TapeSetRestartOnThread()
        try:
            yield
        finally:
            pywrap_tfe.TFE_Py_TapeSetStopOnThread()


def map_examples(traced: Traced, batch: Batch, *more: tf.Tensor, vectorize: bool) -> Element:
    """Call `traced` on a batch of each example alone, and on `more`. The joined results can be differentiated."""

    @tf.autograph.experimental.do_not_convert
    def one(example: list[tf.Tensor]) -> list[tf.Tensor]:
        results = traced(with_leaves(batch, [tensor[None] for tensor in example]), *more)
        return [tf.squeeze(tensor, 0) for tensor in leaves(results)]

    results = leaves(traced.structured_outputs)
    if vectorize:
        with _without_logs(), _without_rank_4_products():
            joined = tf.vectorized_map(one, leaves(batch), warn=False)
    else:
        signature = [tf.TensorSpec(tensor.shape[1:], tensor.dtype) for tensor in results]
        at_once = 1 if contains(traced.graph, EAGER_PYTHON) else None
        joined = tf.map_fn(one, leaves(batch), fn_output_signature=signature, parallel_iterations=at_once)
    for tensor, result in zip(joined, results, strict=True):
        tensor.set_shape([None, *result.shape[1:]])
    return with_leaves(traced.structured_outputs, joined)


@contextlib.contextmanager
def _without_logs() -> Iterator[None]:
    """Silence vectorized_map, which logs pages about an op that it cannot convert. The plan reports that."""

    def silent(record: object) -> bool:
        return False

    tf.get_logger().addFilter(silent)
    try:
        yield
    finally:
        tf.get_logger().removeFilter(silent)


@contextlib.contextmanager
def _without_rank_4_products() -> Iterator[None]:
    """Make vectorized_map multiply in five dimensions where it would in four.

    Before TensorFlow 2.22, oneDNN writes past its buffer when it multiplies shape (n, 1, rows, columns) by a
    matrix, which is what a Dense layer on one sequence turns into.
    """
    converters = pfor._pfor_converter_registry
    stock = converters["BatchMatMulV2"]

    def convert(product: pfor._PforInput) -> pfor.WrappedTensor:
        if product.op.outputs[0].shape.rank != 3:
            return stock(product)
        product.expanddim_inputs_for_broadcast()
        left, right = (tf.expand_dims(operand.t, 0) for operand in product.inputs)
        result = tf.matmul(left, right, adjoint_a=product.get_attr("adj_x"), adjoint_b=product.get_attr("adj_y"))
        return pfor.wrap(tf.squeeze(result, 0), True)

    converters["BatchMatMulV2"] = convert
    try:
        yield
    finally:
        converters["BatchMatMulV2"] = stock


def kept_apart() -> contextlib.AbstractContextManager[object]:
    """Return a scope for ops that are known not to mix examples, though they might look as if they could."""
    return tf.name_scope(_KEPT_APART)


def is_vouched(op: tf.Operation) -> bool:
    """Return whether the op was made under `kept_apart`, or is the gradient of such an op."""
    return _KEPT_APART in op.name


def unvouched(ops: Iterable[tf.Operation]) -> list[tf.Operation]:
    return [op for op in ops if not is_vouched(op)]


def is_random(op: tf.Operation) -> bool:
    return any(word in op.type for word in ("Random", "TruncatedNormal", "Multinomial", "StatefulUniform", "Rng"))


def upstream(tensors: Iterable[tf.Tensor], *, stop_at: frozenset[str] = frozenset()) -> set[tf.Operation]:
    """Return the ops that the tensors are computed from, going through no op of a type in `stop_at`."""
    found: set[tf.Operation] = set()
    pending = [tensor.op for tensor in tensors]
    while pending:
        op = pending.pop()
        if op not in found and op.type not in stop_at:
            found.add(op)
            pending.extend(tensor.op for tensor in op.inputs)
    return found


def downstream(tensors: Iterable[tf.Tensor], *, stop_at: frozenset[str] = frozenset()) -> set[tf.Operation]:
    """Return the tensors' ops and those computed from them, going through no op of a type in `stop_at`."""
    found = {tensor.op for tensor in tensors}
    pending = list(found)
    while pending:
        for output in pending.pop().outputs:
            consumers = {op for op in output.consumers() if op not in found and op.type not in stop_at}
            found |= consumers
            pending.extend(consumers)
    return found


def with_nested(ops: Iterable[tf.Operation]) -> Iterator[tf.Operation]:
    """Yield the ops, and those of the functions, branches and loop bodies that they call."""
    for op in ops:
        yield op
        yield from with_nested(called_ops(op))


def contains(graph: tf.Graph, op_type: str) -> bool:
    return any(op.type == op_type for op in with_nested(graph.get_operations()))


def called_ops(op: tf.Operation) -> Iterator[tf.Operation]:
    """Yield the ops in the functions, branches or loop body that `op` itself calls."""
    if not op.type.endswith(("PartitionedCall", "While", "If", "Case")):
        return
    for attribute in op.node_def.attr.values():
        for function in (attribute.func, *attribute.list.func):
            called = function.name and op.graph._get_function(function.name)
            # Functions of TensorFlow 1's kind, such as those in the CTC loss, keep no graph.
            if hasattr(called, "graph"):
                yield from called.graph.get_operations()
