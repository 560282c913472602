"""The traced function of a map, filter, interleave or flat_map."""

import functools
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tensorflow as tf
from tensorflow.python.data.ops import structured_function

from dsource.profiling.callsites import watch_call_sites
from dsource.profiling.tfdata.construction import returned_dataset
from dsource.usercode import library_of

PYTHON_OPS = frozenset({"PyFunc", "PyFuncStateless", "EagerPyFunc"})
_KERAS_LAYER = str(Path("keras", "src", "layers", "layer.py"))


@dataclass(frozen=True, eq=False)
class StageFunction:
    wrapper: Any  # tf.data's StructuredFunctionWrapper

    @property
    def python(self) -> Callable[..., Any]:
        """The callable that the user passed."""
        return self.wrapper._func

    @property
    def concrete(self) -> Any:
        """The ConcreteFunction, over the element's flat tensors."""
        return self.wrapper.function

    @property
    def name(self) -> str:
        function: Any = self.python
        while isinstance(function, functools.partial):
            function = function.func
        return getattr(function, "__name__", None) or type(function).__name__

    @functools.cached_property
    def nodes(self) -> list[Any]:
        """Every NodeDef, those of nested functions, branches and loops included."""
        graph = self.concrete.graph.as_graph_def()
        return [*graph.node, *(node for function in graph.library.function for node in function.node_def)]

    @functools.cached_property
    def op_types(self) -> frozenset[str]:
        return frozenset(node.op for node in self.nodes)

    @property
    def python_tokens(self) -> list[str]:
        """The keys of the Python callbacks (numpy_function, py_function, generators) that it runs."""
        return [node.attr["token"].s.decode() for node in self.nodes if node.op in PYTHON_OPS]

    @functools.cached_property
    def layer_scopes(self) -> list[str]:
        """The name scopes of the Keras layers that it calls, innermost first. Only TensorFlow's backend opens any."""
        if not self.calls_layers or sys.modules["keras"].backend.backend() != "tensorflow":
            return []
        ops = self.concrete.graph.get_operations()
        scopes = {"/".join(op.name.split("/")[:-1][: _layer_depth(op)]) for op in ops}
        return sorted(scopes - {""}, key=len, reverse=True)

    @property
    def calls_layers(self) -> bool:
        return any(map(_layer_depth, self.concrete.graph.get_operations()))

    def line_of(self, op_name: str) -> tuple[str, int] | None:
        """The user's line that made an op."""
        ops = (op for op in self.concrete.graph.get_operations() if op.name == op_name)
        frames = [frame for op in ops for frame in op.traceback if library_of(frame.filename) is None]
        return (frames[-1].filename, frames[-1].lineno) if frames else None

    def inner_dataset(self) -> tf.data.Dataset | None:
        """The symbolic dataset that the function builds and returns, if any."""
        if not isinstance(self.wrapper.output_structure, tf.data.DatasetSpec):
            return None
        found = returned_dataset(self.concrete.graph)
        return found if found is not None else self._retraced_inner_dataset()

    def _retraced_inner_dataset(self) -> tf.data.Dataset | None:
        if not any(op.type.removesuffix("V2").endswith("Dataset") for op in self.concrete.graph.get_operations()):
            return None
        try:
            with watch_call_sites():
                again = structured_function.StructuredFunctionWrapper(
                    self.python, "dsource", input_structure=self.wrapper._input_structure
                )
        except Exception:  # A function that cannot be traced twice is timed as one stage.
            return None
        return returned_dataset(again.function.graph)


def _layer_depth(op: tf.Operation) -> int:
    return sum(frame.name == "__call__" and frame.filename.endswith(_KERAS_LAYER) for frame in op.traceback)
