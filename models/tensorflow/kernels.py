"""oneDNN's kernels for one graph, in a process where TensorFlow leaves oneDNN off, as it does without AVX-512.

The kernels are built in either way. TensorFlow's switch is read once and holds for the whole process, so this renames
the ops of a copy of the graph, as its own rewrite would.
"""

import functools
import time
import uuid
import weakref
from collections.abc import Callable, Collection, Iterator

import numpy as np
import tensorflow as tf
from tensorflow.core.framework.function_pb2 import FunctionDef
from tensorflow.core.framework.node_def_pb2 import NodeDef
from tensorflow.python.eager import context, execute
from tensorflow.python.util._pywrap_determinism import is_enabled as is_deterministic

from dsource.models.tensorflow.graphs import Traced, in_isolation, runs_on_eigen, trace
from dsource.nest import Element

# A plain MatMul is left out, since Eigen's already calls oneDNN.
_ONEDNN_OPS = {
    "Conv2D": "_MklNativeConv2D",
    "Conv2DBackpropInput": "_MklNativeConv2DBackpropInput",
    "MaxPool": "_MklNativeMaxPool",
    "MaxPoolGrad": "_MklNativeMaxPoolGrad",
    "BatchMatMulV2": "_MklBatchMatMulV2",
    "Einsum": "_MklEinsum",
    "Transpose": "_MklTranspose",
}
_WORTH_IT = frozenset({"Conv2D", "Einsum", "BatchMatMulV2"})
_TRIAL_RUNS = 4


def gains_from_onednn(network_ops: Collection[str]) -> bool:
    """Return whether a step with ops of these types should bring its own kernels."""
    if not runs_on_eigen() or is_deterministic() or _WORTH_IT.isdisjoint(network_ops):
        return False
    return _is_right_and_faster()


class WithOneDnn:
    """Runs a copy of a traced function, and of those that it calls, on a flat list of its arguments."""

    def __init__(self, traced: Traced) -> None:
        self._traced, suffix = traced, f"_onednn_{uuid.uuid4().hex[:8]}"
        functions = [*traced.graph.as_graph_def().library.function, FunctionDef()]
        functions[-1].CopyFrom(traced.function_def)
        names = {function.signature.name for function in functions}
        for function in functions:
            function.signature.name += suffix
            for called in _called_functions(function):
                called.name += suffix * (called.name in names)
            if not function.attr.get("_XlaMustCompile", False):
                _rename_ops(function)
            context.context().add_function_def(function)
            weakref.finalize(self, context.context().remove_function, function.signature.name).atexit = False
        self._name, self._outputs = functions[-1].signature.name, len(functions[-1].signature.output_arg)

    def __call__(self, arguments: list[tf.Tensor]) -> Element:
        state = context.context()
        attributes = state.function_call_options.as_attrs()
        flat = tuple(part for pair in attributes.items() for part in pair)
        inputs = [*arguments, *self._traced.captured_inputs]
        outputs = execute.execute(self._name, self._outputs, inputs, flat, state)
        return tf.nest.pack_sequence_as(self._traced.structured_outputs, outputs)


def _called_functions(function: FunctionDef) -> Iterator[Element]:
    for node in function.node_def:
        for attribute in node.attr.values():
            if attribute.HasField("func"):
                yield attribute.func
            elif attribute.HasField("list"):
                yield from attribute.list.func


def _rename_ops(function: FunctionDef) -> None:
    by_name = {node.name: node for node in function.node_def}
    for node in function.node_def:
        if node.op == "MaxPoolGrad":
            # oneDNN's gradient reads where the forward kernel found each maximum.
            forward = by_name.get(node.input[1].partition(":")[0])
            if forward is not None and _has_kernel(node) and forward.op in ("MaxPool", _ONEDNN_OPS["MaxPool"]):
                node.input.insert(3, f"{forward.name}:workspace:0")
                for part in (forward, node):
                    _rename(part)
                    part.attr["workspace_enabled"].b = True
        elif node.op != "MaxPool" and _has_kernel(node):
            _rename(node)


def _has_kernel(node: NodeDef) -> bool:
    if node.op not in _ONEDNN_OPS or node.attr["T"].type != tf.float32.as_datatype_enum:
        return False
    if node.op == "Einsum":
        return node.attr["N"].i == 2
    if "ksize" in node.attr and node.attr["ksize"].list.i[::3] != [1, 1]:
        return False
    return "padding" not in node.attr or node.attr["padding"].s != b"EXPLICIT"


def _rename(node: NodeDef) -> None:
    node.op = _ONEDNN_OPS.get(node.op, node.op)
    node.attr["_kernel"].s = b"MklNameChangeOp"
    for name in ("_output_shapes", "grad_x", "grad_y"):
        node.attr.pop(name, None)


@functools.cache
def _is_right_and_faster() -> bool:
    """Try every one of the kernels on a small pass, beside TensorFlow's own. Some builds lack them."""
    verdict = []

    def small_pass(images: tf.Tensor, kernel: tf.Tensor) -> tf.Tensor:
        with tf.GradientTape() as tape:
            tape.watch(images)
            maps = tf.reshape(tf.nn.max_pool2d(tf.nn.conv2d(images, kernel, 1, "SAME"), 2, 2, "VALID"), [32, 64, 16])
            total = tf.reduce_sum(tf.einsum("bsd,btd->bst", maps, maps) @ maps)
        return tf.transpose(tape.gradient(total, images), [0, 3, 1, 2])

    def measure() -> None:
        rng = np.random.default_rng(0)
        arguments = [tf.constant(rng.standard_normal(shape, np.float32)) for shape in ((32, 16, 16, 8), (3, 3, 8, 16))]
        traced = trace(small_pass, *arguments)
        stock, stock_seconds = _timed(lambda: traced(*arguments))
        try:
            own, own_seconds = _timed(functools.partial(WithOneDnn(traced), arguments))
        except tf.errors.OpError:
            return
        verdict.append(own_seconds < stock_seconds and np.abs(own - stock).max() < 1e-3 * np.abs(stock).max())

    in_isolation(measure)
    return any(verdict)


def _timed(function: Callable[[], tf.Tensor]) -> tuple[np.ndarray, float]:
    """Return the result, and the least processor time of a call, which other programs do not lengthen."""
    seconds = []
    for _ in range(_TRIAL_RUNS):
        start = time.process_time()
        result = function().numpy()
        seconds.append(time.process_time() - start)
    return result, min(seconds)
