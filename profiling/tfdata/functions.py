"""The traced function of a map, filter, interleave or flat_map."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import tensorflow as tf
from tensorflow.python.data.ops import structured_function

from dsource.profiling.callsites import watch_call_sites
from dsource.profiling.tfdata.construction import returned_dataset

PYTHON_OPS = frozenset({"PyFunc", "PyFuncStateless", "EagerPyFunc"})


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
