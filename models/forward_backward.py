"""A function as two graphs: one that computes and saves, and one that turns what was saved into gradients."""

import dataclasses
import itertools
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

import keras
import tensorflow as tf
from tensorflow.python.eager import record
from tensorflow.python.ops import resource_variable_ops

from dsource.errors import DsourceError
from dsource.nest import Element, KeyPath


class Gradients(NamedTuple):
    inputs: tuple[Element, ...]
    """Nested like the positional arguments, with None for what is left out or not a float tensor."""
    variables: list[tuple[tf.Tensor, keras.Variable]]
    """(gradient, variable) pairs, as `optimizer.apply_gradients` takes them."""


@dataclasses.dataclass(frozen=True)
class _Trace:
    """The backward graph that belongs to one trace of the forward graph."""

    backward: tf.types.experimental.ConcreteFunction
    captures: list[tf.Tensor | None]
    """What `backward` closes over: variables and constants, or None for a value that forward saves."""
    output_paths: list[KeyPath]
    differentiable: list[int]
    arguments: tuple[Element, ...]
    """Nested like the arguments: True where a gradient is computed, otherwise None."""
    variables: list[keras.Variable]


class ForwardBackward:
    """Splits `function`, which may be a Keras model, into a forward and a backward graph.

    Both are traced once per signature, as by `tf.function`. `input_gradients` is True, False, or the
    positions of the arguments that need gradients; keyword arguments never get any. `variables` defaults
    to a layer's trainable variables, or to those that the function uses.
    """

    def __init__(
        self,
        function: Callable[..., Element],
        *,
        input_gradients: bool | Collection[int] = True,
        variables: Sequence[keras.Variable | tf.Variable] | None = None,
        jit_compile: bool = False,
    ) -> None:
        self._layer = function if isinstance(function, keras.Layer) else None
        # AutoGraph converts the user's function, and leaves the code around it alone.
        autograph = tf.__internal__.autograph
        self._function = autograph.tf_convert(function, autograph.control_status_ctx())
        self._input_gradients = input_gradients
        self._variables = variables
        self._jit_compile = jit_compile
        self._traces: list[_Trace] = []
        self._forward = tf.function(self._trace_forward, autograph=False, jit_compile=jit_compile)
        self._backward = tf.function(self._trace_backward, autograph=False, jit_compile=jit_compile)

    def forward(self, *args: Element, **kwargs: Element) -> tuple[Element, Element]:
        """Return the function's outputs, and an opaque nest of tensors for `backward`."""
        return _unrecorded(self._forward, *_as_tensors(args), **kwargs)

    def backward(self, saved: Element, output_gradients: Element) -> Gradients:
        """Return the gradients for the call that returned `saved`, without running the function again.

        `output_gradients` is nested like the outputs. None, or an entry that is left out, counts as zeros.
        """
        trace = self._trace_of(saved)
        inputs, variables = _unrecorded(self._backward, saved, output_gradients)
        remaining = iter(inputs)
        nested = tf.nest.map_structure(lambda wanted: next(remaining) if wanted else None, trace.arguments)
        return Gradients(nested, list(zip(variables, trace.variables, strict=True)))

    def __call__(self, *args: Element, **kwargs: Element) -> Element:
        """Return the function's outputs. A gradient tape records the call as one operation."""
        if any(map(_is_differentiable, tf.nest.flatten(kwargs))):
            raise DsourceError("A float tensor passed by keyword would get no gradient. Pass it by position.")
        args = _as_tensors(args)
        outputs, saved = self.forward(*args, **kwargs)
        trace = self._trace_of(saved)
        variables = list(map(_backend_variable, trace.variables))
        for variable in variables:
            resource_variable_ops.variable_accessed(variable)
        sources = _wanted_inputs(args, trace.arguments) + [variable.handle for variable in variables]
        flat = tf.nest.flatten(outputs)

        def gradients(*given: tf.Tensor | None) -> list[tf.Tensor]:
            found = dict(zip(trace.differentiable, given, strict=True))
            nested = tf.nest.pack_sequence_as(outputs, [found.get(index) for index in range(len(flat))])
            for_inputs, for_variables = _unrecorded(self._backward, saved, nested)
            results = [*for_inputs, *for_variables]
            depends_on = sources + [gradient for gradient in given if isinstance(gradient, tf.Tensor)]
            values = [getattr(result, "values", result) for result in results]
            record.record_operation("ForwardBackwardGradient", values, depends_on, _refuse_second_derivative)
            return results

        record.record_operation("ForwardBackward", [flat[index] for index in trace.differentiable], sources, gradients)
        return outputs

    def _trace_forward(self, /, *args: Element, **kwargs: Element) -> tuple[Element, Element]:
        arguments = tuple(self._mark_wanted(position, argument) for position, argument in enumerate(args))
        inputs = _wanted_inputs(args, arguments)
        with tf.GradientTape() as tape:
            tape.watch(inputs + [_backend_variable(variable) for variable in self._variables or ()])
            outputs = _as_tensors(self._function(*args, **kwargs))
        variables = self._variables
        if variables is None:
            variables = self._layer.trainable_variables if self._layer else tape.watched_variables()
        flat = tf.nest.flatten(outputs)
        if any(isinstance(x, (tf.RaggedTensor, tf.SparseTensor)) and x.dtype.is_floating for x in flat):
            raise DsourceError("ForwardBackward cannot differentiate a ragged or sparse output. Return its values.")
        differentiable = [index for index, output in enumerate(flat) if _is_differentiable(output)]
        targets = [flat[index] for index in differentiable]

        def backward(*output_gradients: tf.Tensor) -> Element:
            sources = (inputs, list(map(_backend_variable, variables)))
            return tape.gradient(targets, sources, list(output_gradients), unconnected_gradients="zero")

        # Traced inside the forward graph, backward captures exactly the forward values that it needs.
        concrete = tf.function(backward, autograph=False).get_concrete_function(
            *map(tf.TensorSpec.from_tensor, targets)
        )
        graph = tf.compat.v1.get_default_graph()
        outside = {inner.ref(): outer for outer, inner in graph.captures}
        captures = [outside.get(x.ref()) if getattr(x, "graph", None) is graph else x for x in concrete.captured_inputs]
        values = [x for x, capture in zip(concrete.captured_inputs, captures, strict=True) if capture is None]
        if self._jit_compile and any(value.dtype == tf.variant for value in values):
            raise DsourceError(
                "XLA cannot pass the state of a loop, such as a recurrent layer's, from forward to backward. "
                "Use jit_compile=False."
            )
        paths = [path for path, _ in keras.tree.flatten_with_path(outputs)]
        self._traces.append(_Trace(concrete, captures, paths, differentiable, arguments, list(variables)))
        # A dict's keys are part of a signature, so backward is traced anew for each trace of forward.
        return outputs, {(id(self), len(self._traces) - 1): (values, [tf.shape(target) for target in targets])}

    def _trace_backward(self, saved: Element, output_gradients: Element) -> Element:
        trace = self._trace_of(saved)
        ((values, shapes),) = saved.values()
        given = {path: value for path, value in keras.tree.flatten_with_path(output_gradients) if value is not None}
        unknown = [path for path in given if path not in trace.output_paths]
        if unknown:
            raise DsourceError(
                f"The output gradients are not nested like the outputs: they have an entry at {list(unknown[0])}, "
                f"and the outputs at {', '.join(str(list(path)) for path in trace.output_paths)}."
            )
        specs = trace.backward.structured_input_signature[0]
        gradients = [
            _output_gradient(given.get(trace.output_paths[index]), spec, shape)
            for index, spec, shape in zip(trace.differentiable, specs, shapes, strict=True)
        ]
        remaining = iter(values)
        captured = [next(remaining) if capture is None else capture for capture in trace.captures]
        return trace.backward._call_flat(gradients, captured)

    def _trace_of(self, saved: Element) -> _Trace:
        match list(saved) if isinstance(saved, dict) else None:
            case [(owner, index)] if owner == id(self):
                return self._traces[index]
        raise DsourceError(
            "backward takes the saved values that this object's forward returned, as its first argument."
        )

    def _mark_wanted(self, position: int, argument: Element) -> Element:
        """Return a nest like the argument: True where a gradient is computed, otherwise None."""
        wanted = self._input_gradients
        if not isinstance(wanted, bool):
            wanted = position in wanted
        return tf.nest.map_structure(lambda leaf: (wanted and _is_differentiable(leaf)) or None, argument)


def _wanted_inputs(args: Element, marks: Element) -> list[tf.Tensor]:
    return list(itertools.compress(tf.nest.flatten(args), tf.nest.flatten(marks)))


def _unrecorded(function: tf.types.experimental.PolymorphicFunction, /, *args: Element, **kwargs: Element) -> Element:
    """Call a `tf.function` out of sight of any tape, which would make TensorFlow derive its own backward graph."""
    if not record.could_possibly_record():
        return function(*args, **kwargs)
    # Tracing comes first, since it needs a tape of its own.
    concrete = function.get_concrete_function(*args, **kwargs)
    with record.stop_recording():
        return concrete(*args, **kwargs)


def _output_gradient(given: Element, spec: tf.TensorSpec, shape: tf.Tensor) -> tf.Tensor:
    if given is None:
        return tf.zeros(shape, spec.dtype)
    gradient = tf.cast(tf.convert_to_tensor(given), spec.dtype)
    if not spec.shape.is_compatible_with(gradient.shape):
        raise DsourceError(f"An output has the shape {spec.shape}, but its gradient has the shape {gradient.shape}.")
    return gradient


def _refuse_second_derivative(*gradients: object) -> None:
    raise DsourceError("ForwardBackward gives first derivatives only. Call the function itself for higher ones.")


def _as_tensors(nest: Element) -> Element:
    def convert(leaf: object) -> object:
        if hasattr(leaf, "__array__") and not isinstance(leaf, tf.RaggedTensor | tf.SparseTensor):
            return tf.convert_to_tensor(leaf)
        return leaf

    return tf.nest.map_structure(convert, nest)


def _is_differentiable(value: object) -> bool:
    return isinstance(value, tf.Tensor) and (value.dtype.is_floating or value.dtype.is_complex)


def _backend_variable(variable: keras.Variable | tf.Variable) -> tf.Variable:
    return variable.value if isinstance(variable, keras.Variable) else variable
