"""Which components of an element a traced function reads, and calling that function from a new one."""

import collections
from collections.abc import Callable, Iterable, Mapping, Sequence

import tensorflow as tf
from tensorflow.python.autograph.core import ag_ctx
from tensorflow.python.autograph.impl import api as autograph
from tensorflow.python.data.util import nest, structure

from dsource.nest import Element, Specs
from dsource.pipeline.tfdata.functions import TracedFunction


def arguments_of(function: TracedFunction) -> list[tf.Tensor]:
    """Return the graph's placeholders for the element's flat tensors."""
    graph = function.concrete.graph
    return graph.inputs[: len(graph.inputs) - len(function.concrete.captured_inputs)]


def results_of(function: TracedFunction) -> list[tf.Tensor]:
    count = len(structure.get_flat_tensor_specs(function.wrapper.output_structure))
    return function.concrete.graph.outputs[:count]


def ops_behind(tensors: Iterable[tf.Tensor]) -> set[tf.Operation]:
    found = set()
    pending = [tensor.op for tensor in tensors]
    while pending:
        op = pending.pop()
        if op not in found:
            found.add(op)
            pending += [tensor.op for tensor in op.inputs]
    return found


def used_arguments(function: TracedFunction) -> set[int]:
    return {index for index, argument in enumerate(arguments_of(function)) if argument.consumers()}


def has_constant_result(function: TracedFunction) -> bool:
    arguments = {argument.op for argument in arguments_of(function)}
    return any(arguments.isdisjoint(ops_behind([result])) for result in results_of(function))


def passed_through(function: TracedFunction) -> dict[int, int]:
    """Return, for each flat result that is an argument unchanged, that argument's index."""
    arguments = {argument.name: index for index, argument in enumerate(arguments_of(function))}
    found = {}
    for index, tensor in enumerate(results_of(function)):
        while tensor.op.type in ("Identity", "EnsureShape"):
            tensor = tensor.op.inputs[0]
        if tensor.name in arguments:
            found[index] = arguments[tensor.name]
    return found


def tensor_names(spec: Specs, name: str) -> list[str]:
    """Return, for each flat tensor of an element called `name`, the code for its component, such as `name[0]['x']`."""
    if not nest.is_nested(spec):
        return [name] * len(structure.get_flat_tensor_specs(spec))
    names = []
    for key, part in sorted(spec.items()) if isinstance(spec, Mapping) else enumerate(spec):
        names += tensor_names(part, f"{name}[{key!r}]")
    return names


def flat_function(function: Callable[[list[tf.Tensor]], Element], spec: Specs) -> Callable[..., Element]:
    """Return a function for `map` or `filter` that hands `function` the flat tensors of elements like `spec`."""

    @tf.autograph.experimental.do_not_convert
    def apply(*parts: Element) -> Element:
        return function(structure.to_tensor_list(spec, parts if type(spec) is tuple else parts[0]))

    return apply


def call_flat(function: TracedFunction, tensors: Sequence[tf.Tensor | None]) -> list[tf.Tensor]:
    """Call the graph as it was traced. None stands for an argument that it does not use."""
    filled = []
    for tensor, argument in zip(tensors, arguments_of(function), strict=True):
        if tensor is None:
            tensor = tf.zeros([size or 0 for size in argument.shape or ()], argument.dtype)
        filled.append(tensor)
    return function.concrete(*filled)


def as_callable(function: TracedFunction) -> Callable[[Element], Element]:
    """Return the graph as a function from one whole element to another."""

    def apply(element: Element) -> Element:
        results = function.concrete(*structure.to_tensor_list(function.input_spec, element))
        return structure.from_compatible_tensor_list(function.wrapper.output_structure, results)

    return apply


def with_edited_result(function: TracedFunction, edit: Callable[[Element], Element]) -> Callable[..., Element]:
    """Return the user's function, to be traced anew, with `edit` applied to its result."""
    converted = autograph.tf_convert(function.python, ag_ctx.control_status_ctx())
    return tf.autograph.experimental.do_not_convert(lambda *parts: edit(converted(*parts)))


def traces_the_same(function: TracedFunction) -> bool:
    """Return whether tracing it again gives the same graph. A closure over a loop variable, for one, does not."""
    return _ops_and_constants(function.traced_again()) == _ops_and_constants(function)


def _ops_and_constants(function: TracedFunction) -> collections.Counter[str | bytes]:
    constants = [node.attr["value"].tensor.SerializeToString() for node in function.nodes if node.op == "Const"]
    return collections.Counter([*constants, *(node.op for node in function.nodes)])
