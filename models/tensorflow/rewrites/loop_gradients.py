"""Cheaper gradients for the ops in a recurrent loop, which is differentiated for its states alone.

TensorFlow would also build the weights' gradients there, and keep every tensor's shape at every step, in case the
batch axis is broadcast. That doubles the loop's graph, and the time to trace and optimize it.
"""

from collections.abc import Callable, Sequence

import tensorflow as tf

from dsource.models.tensorflow.graphs import downstream

# An input's gradient where nothing is broadcast, given the op, the input's slot and the output's gradient.
_WITHOUT_BROADCAST: dict[str, Callable[[tf.Operation, int, tf.Tensor], tf.Tensor]] = {
    "AddV2": lambda op, slot, gradient: gradient,
    "Sub": lambda op, slot, gradient: -gradient if slot else gradient,
    "Mul": lambda op, slot, gradient: gradient * op.inputs[1 - slot],
}


def differentiate_only(sources: Sequence[tf.Tensor]) -> None:
    """Make the loop body being traced pass gradients to these tensors only, each of which has a row per example."""
    varying = downstream(sources)

    def to_varying_inputs(op: tf.Operation, gradient: tf.Tensor) -> list[tf.Tensor | None]:
        gradients: list[tf.Tensor | None] = [None] * len(op.inputs)
        for slot, tensor in enumerate(op.inputs):
            if tensor.op in varying:
                gradients[slot] = _WITHOUT_BROADCAST[op.type](op, slot, tf.convert_to_tensor(gradient))
        return gradients

    for op in sources[0].graph.get_operations():
        if op not in varying:
            op._gradient_function = _to_no_input
        elif op.type in _WITHOUT_BROADCAST and all(_is_like_output(own, op) for own in op.inputs if own.op in varying):
            op._gradient_function = to_varying_inputs


def _to_no_input(op: tf.Operation, *gradients: tf.Tensor) -> list[None]:
    return [None] * len(op.inputs)


def _is_like_output(tensor: tf.Tensor, op: tf.Operation) -> bool:
    """Return whether the tensor is real and has the output's shape, in which only the examples' axis may be open."""
    shape = op.outputs[0].shape
    return tensor.dtype.is_floating and bool(shape.rank) and shape[1:].is_fully_defined() and tensor.shape == shape
