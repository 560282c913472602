"""Which components of an element a traced function reads, and calling that function from a new one."""

import collections
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import tensorflow as tf
from tensorflow.python.autograph.core import ag_ctx
from tensorflow.python.autograph.impl import api as autograph
from tensorflow.python.data.ops import structured_function
from tensorflow.python.data.util import nest, structure

from dsource.pipeline.tfdata.functions import TracedFunction


def arguments_of(function: TracedFunction) -> list[Any]:
    """The graph's placeholders for the element's flat tensors."""
    graph = function.concrete.graph
    return graph.inputs[: len(graph.inputs) - len(function.concrete.captured_inputs)]


def results_of(function: TracedFunction) -> list[Any]:
    count = len(structure.get_flat_tensor_specs(function.wrapper.output_structure))
    return function.concrete.graph.outputs[:count]


def ops_behind(tensors: Iterable[Any]) -> set[Any]:
    found: set[Any] = set()
    pending = [tensor.op for tensor in tensors]
    while pending:
        if (op := pending.pop()) not in found:
            found.add(op)
            pending += [tensor.op for tensor in op.inputs]
    return found


def used_arguments(function: TracedFunction) -> set[int]:
    return {index for index, argument in enumerate(arguments_of(function)) if argument.consumers()}


def passed_through(function: TracedFunction) -> dict[int, int]:
    """For each flat result that is an argument unchanged, that argument's index."""
    arguments = {argument.name: index for index, argument in enumerate(arguments_of(function))}
    found = {}
    for index, tensor in enumerate(results_of(function)):
        while tensor.op.type in ("Identity", "EnsureShape"):
            tensor = tensor.op.inputs[0]
        if tensor.name in arguments:
            found[index] = arguments[tensor.name]
    return found


def tensor_paths(spec: Any) -> list[tuple[Any, ...]]:
    """For each flat tensor of an element, the keys that lead to its component."""
    return [
        path
        for path, leaf in zip(_paths(spec), nest.flatten(spec), strict=True)
        for _ in structure.get_flat_tensor_specs(leaf)
    ]


def _paths(spec: Any) -> list[tuple[Any, ...]]:
    if not nest.is_nested(spec):
        return [()]
    parts = sorted(spec.items()) if isinstance(spec, Mapping) else enumerate(spec)
    return [(key, *path) for key, part in parts for path in _paths(part)]


def flat_function(function: Callable[[list[Any]], Any], spec: Any) -> Callable[..., Any]:
    """A function for `map` or `filter` that hands `function` the flat tensors of elements like `spec`."""

    @tf.autograph.experimental.do_not_convert
    def apply(*parts: Any) -> Any:
        return function(structure.to_tensor_list(spec, parts if type(spec) is tuple else parts[0]))

    return apply


def call_flat(function: TracedFunction, tensors: Sequence[Any | None]) -> list[Any]:
    """Call the graph as it was traced. None stands for an argument that it does not use."""
    filled = [
        tf.zeros([size or 0 for size in argument.shape] if argument.shape else [], argument.dtype)
        if tensor is None
        else tensor
        for tensor, argument in zip(tensors, arguments_of(function), strict=True)
    ]
    return function.concrete(*filled)


def as_callable(function: TracedFunction) -> Callable[[Any], Any]:
    """The graph as a function from one whole element to another."""
    wrapper = function.wrapper

    def apply(element: Any) -> Any:
        results = function.concrete(*structure.to_tensor_list(wrapper._input_structure, element))
        return structure.from_compatible_tensor_list(wrapper.output_structure, results)

    return apply


def with_edited_result(function: TracedFunction, edit: Callable[[Any], Any]) -> Callable[..., Any]:
    """The user's function, to be traced anew, with `edit` applied to what it returns."""
    converted = autograph.tf_convert(function.python, ag_ctx.control_status_ctx())

    @tf.autograph.experimental.do_not_convert
    def apply(*parts: Any) -> Any:
        return edit(converted(*parts))

    return apply


def traces_the_same(function: TracedFunction) -> bool:
    """Whether tracing it again gives the same graph. A closure over a loop variable, for one, does not."""
    again = structured_function.StructuredFunctionWrapper(
        function.python, "dsource", input_structure=function.wrapper._input_structure
    )
    return _fingerprint(TracedFunction(again)) == _fingerprint(function)


def _fingerprint(function: TracedFunction) -> collections.Counter[tuple[str, bytes]]:
    return collections.Counter(
        (node.op, node.attr["value"].tensor.SerializeToString() if node.op == "Const" else b"")
        for node in function.nodes
    )
