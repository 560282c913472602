"""The traced function of a stage such as a map, and the effects that its ops have."""

import contextlib
import functools
import re
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import tensorflow as tf
from tensorflow.core.framework.node_def_pb2 import NodeDef
from tensorflow.python.data.ops import structured_function
from tensorflow.python.framework import op_def_registry

from dsource.nest import Element, Specs
from dsource.pipeline.stage import Effects
from dsource.pipeline.tfdata.hooks import returned_dataset, watch_call_sites
from dsource.usercode import Line, innermost_user_line

PYTHON_OPS = frozenset({"PyFunc", "PyFuncStateless", "EagerPyFunc"})
FILE_OPS = re.compile(r"ReadFile|MatchingFiles|WriteFile|(TFRecord|TextLine|FixedLengthRecord)Dataset.*")
RANDOM_OPS = re.compile(
    r"Random|^Rng|Multinomial|TruncatedNormal|DistortedBoundingBox|CandidateSampler|^Stateful(?!Partitioned)|Shuffle"
)
_READS_VARIABLE = frozenset({"ReadVariableOp", "ResourceGather", "ResourceGatherNd"})
_WRITES_VARIABLE = re.compile(r"Assign\w*VariableOp|ResourceScatter\w*|ResourceStridedSliceAssign")
# TensorFlow marks these stateful, yet the same input gives the same output. A call is judged by its body.
_REPEATABLE = re.compile(
    r"^(Assert|ReadFile|MatchingFiles|StatefulPartitionedCall|If|While|Case|LookupTable(Find|Size)V2|CheckNumerics\w*)$"
    r"|Dataset(V\d)?$|^Dummy|^TensorArray|^DatasetToSingleElement$"
)
_KERAS_LAYER = str(Path("keras", "src", "layers", "layer.py"))


@dataclass(frozen=True, eq=False)
class TracedFunction:
    wrapper: structured_function.StructuredFunctionWrapper

    @property
    def python(self) -> Callable[..., Element]:
        """The callable that the user passed."""
        return self.wrapper._func

    @property
    def concrete(self) -> tf.types.experimental.ConcreteFunction:
        """The graph function, over the element's flat tensors."""
        return self.wrapper.function

    @property
    def input_spec(self) -> Specs:
        return self.wrapper._input_structure

    @property
    def name(self) -> str:
        function = self.python
        while isinstance(function, functools.partial):
            function = function.func
        return getattr(function, "__name__", None) or type(function).__name__

    @functools.cached_property
    def nodes(self) -> list[NodeDef]:
        """Every op, those of nested functions, branches and loops included."""
        graph = self.concrete.graph.as_graph_def()
        nodes = list(graph.node)
        for function in graph.library.function:
            nodes += function.node_def
        return nodes

    @functools.cached_property
    def op_types(self) -> frozenset[str]:
        return frozenset(node.op for node in self.nodes)

    @functools.cached_property
    def stateful_ops(self) -> frozenset[str]:
        """The op types that TensorFlow marks as stateful. tf.data itself makes a map parallel only if it has none."""
        return frozenset(op for op in self.op_types if getattr(op_def_registry.get(op), "is_stateful", False))

    @property
    def drawing_ops(self) -> frozenset[str]:
        """The types of its random ops that keep their own state."""
        return frozenset(op for op in self.stateful_ops if RANDOM_OPS.search(op) and "Dataset" not in op)

    @functools.cached_property
    def effects(self) -> Effects:
        random_ops = [op for op in self.op_types if RANDOM_OPS.search(op)]
        drawing_ops = self.drawing_ops
        draws = [node for node in self.nodes if node.op in drawing_ops]
        restarts_draws = any(map(_has_seed, draws))
        changing_ops = {op for op in self.stateful_ops if not _REPEATABLE.search(op)}
        return Effects(
            runs_python=bool(self.op_types & PYTHON_OPS),
            draws_with_state=bool(draws),
            # An op without a seed of its own draws from a `tf.random.Generator`.
            draws_in_sequence=restarts_draws or any("seed" not in node.attr for node in draws),
            restarts_draws=restarts_draws,
            draws_from_seed=any(op.startswith("Stateless") for op in random_ops),
            permutes="RandomShuffle" in drawing_ops,
            shuffles_inside=any("Dataset" in op for op in random_ops),
            reads_variables=bool(self.op_types & _READS_VARIABLE),
            writes_variables=any(map(_WRITES_VARIABLE.fullmatch, self.op_types)),
            has_side_effects=bool(changing_ops - PYTHON_OPS - _READS_VARIABLE - drawing_ops),
            reads_files=any(map(FILE_OPS.fullmatch, self.op_types)),
            hides_stages=bool(self.captured(tf.variant)),
        )

    def captured(self, dtype: tf.DType) -> list[tf.Tensor]:
        """Return the tensors of one type in its closure: `resource` for variables, `variant` for datasets."""
        return [tensor for tensor in self.concrete.captured_inputs if tensor.dtype == dtype]

    @property
    def python_tokens(self) -> list[str]:
        """The keys of the Python callbacks (numpy_function, py_function, generators) that it runs."""
        return [node.attr["token"].s.decode() for node in self.nodes if node.op in PYTHON_OPS]

    @functools.cached_property
    def calls_layers(self) -> bool:
        return any(map(_layer_depth, self.concrete.graph.get_operations()))

    @functools.cached_property
    def layer_scopes(self) -> list[str]:
        """The name scopes of the Keras layers that it calls, innermost first. Only TensorFlow's backend opens any."""
        if not self.calls_layers or sys.modules["keras"].backend.backend() != "tensorflow":
            return []
        scopes = set()
        for op in self.concrete.graph.get_operations():
            enclosing = op.name.split("/")[:-1]
            scopes.add("/".join(enclosing[: _layer_depth(op)]))
        return sorted(scopes - {""}, key=len, reverse=True)

    def line_of(self, op_name: str) -> Line | None:
        """Return the user's line that made an op."""
        for op in self.concrete.graph.get_operations():
            if op.name == op_name:
                return line_of_op(op)
        return None

    def traced_again(self, python: Callable[..., Element] | None = None) -> "TracedFunction":
        """Run the user's Python again, or `python` in its place, and return the new graph."""
        wrapper = structured_function.StructuredFunctionWrapper(
            python or self.python, "dsource", input_structure=self.input_spec
        )
        return TracedFunction(wrapper)

    def inner_dataset(self) -> tf.data.Dataset | None:
        """Return the symbolic dataset that the function builds and returns, if any."""
        if not isinstance(self.wrapper.output_structure, tf.data.DatasetSpec):
            return None
        found = returned_dataset(self.concrete.graph)
        builds_one = any(re.search(r"Dataset(V\d)?$", op.type) for op in self.concrete.graph.get_operations())
        if found is None and builds_one:
            # It was built before dsource could watch. A function that cannot be traced twice is timed as one stage.
            with contextlib.suppress(Exception), watch_call_sites():
                found = returned_dataset(self.traced_again().concrete.graph)
        return found


def line_of_op(op: tf.Operation) -> Line | None:
    """Return the innermost line of the user's code that made an op."""
    return innermost_user_line((frame.filename, frame.lineno) for frame in reversed(list(op.traceback)))


def _has_seed(node: NodeDef) -> bool:
    return any(name in node.attr and node.attr[name].i for name in ("seed", "seed2"))


def _layer_depth(op: tf.Operation) -> int:
    return sum(frame.name == "__call__" and frame.filename.endswith(_KERAS_LAYER) for frame in op.traceback)
