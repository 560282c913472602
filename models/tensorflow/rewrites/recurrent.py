"""Recurrent layers in a batched pass, for any cell and any length.

The rules cannot reach a weight inside a loop, and unrolling the loop makes the graph grow with the length. So the cell
runs twice. A loop finds the state before every step. Then one call outside the loop takes all steps at once, with time
folded into the batch. On the way back, the loop only finds the gradient of each step's results, and hands it to that
call. There the cell's weights are used like any others, and its ops are checked like any others.
"""

from collections.abc import Callable
from typing import NamedTuple

import keras
import tensorflow as tf

from dsource import keras_compat
from dsource.models.tensorflow.batches import dims, leaves, merge_axes, with_leaves
from dsource.models.tensorflow.graphs import kept_apart
from dsource.models.tensorflow.rewrites.loop_gradients import differentiate_only
from dsource.nest import Element

Tensors = list[tf.Tensor]


class _Step:
    """The cell as a function of flat lists. A result that is both the output and a state appears once."""

    def __init__(self, cell: keras.Layer, initial_state: Element, training: bool | None) -> None:
        self._cell, self._structure = cell, initial_state
        self._options = {}
        if isinstance(cell, keras.Layer) and keras_compat.takes_training(cell):
            self._options["training"] = training

    def __call__(self, inputs: tf.Tensor, states: Tensors) -> Tensors:
        output, new_states = self._cell(inputs, tuple(with_leaves(self._structure, states)), **self._options)
        results = [output, *leaves(new_states)]
        distinct = {id(result): result for result in results}
        self._places = [list(distinct).index(id(result)) for result in results]
        return list(distinct.values())

    def output_and_states(self, results: Tensors) -> Tensors:
        return [results[place] for place in self._places]


class _Loop(NamedTuple):
    results: Tensors
    """The output (of every step, if the layer returns sequences), then the final states."""
    earlier_states: Tensors
    """Those before each step, with time first."""
    nudges: Tensors
    """Zeros that were added to each step's results, with time first. Their gradients are those of the results."""


def run_cell(
    layer: keras.layers.RNN,
    _: Callable[..., Element],
    sequences: tf.Tensor,
    initial_state: Element,
    mask: Element,
    training: bool | None = False,
) -> tuple[tf.Tensor, tf.Tensor, Element]:
    """Return what the layer's `inner_loop` does: the last output, all outputs and the final states."""
    step, starts = _Step(layer.cell, list(initial_state), training), leaves(initial_state)
    mask = next(iter(leaves(mask)), None)
    with kept_apart():
        if layer.go_backwards:
            sequences = tf.reverse(sequences, [1])
        fixed_starts = [tf.stop_gradient(start) for start in starts]
        loop = _run_loop(layer, step, tf.stop_gradient(sequences), fixed_starts, mask)
        inputs = merge_axes(sequences, 2, *[1] * (sequences.shape.rank - 2))
        states = [_folded(tf.stop_gradient(state)) for state in loop.earlier_states]
        repeated_masks = keras_compat.dropout_masks(layer.cell, lambda own: tf.repeat(own, dims(sequences)[1], 0))
    with repeated_masks:
        folded_results = step(inputs, states)

    @tf.custom_gradient
    def join(results: Tensors, *_: Tensors) -> tuple[Tensors, Callable[..., Element]]:
        def backward(*gradients: tf.Tensor) -> list[tf.Tensor | None]:
            with kept_apart():
                found = tf.gradients(loop.results, loop.nudges + fixed_starts, list(gradients))
                of_steps = [None if own is None else _folded(own) for own in found[: len(loop.nudges)]]
            return [None] * len(results) + of_steps + found[len(loop.nudges) :]

        return [tf.identity(result) for result in results], backward

    with kept_apart():
        outputs, *final_states = join([tf.stop_gradient(result) for result in loop.results], folded_results, starts)
    final_states = with_leaves(list(initial_state), final_states)
    if layer.return_sequences:
        return outputs[:, -1], outputs, final_states
    return outputs, outputs[:, None], final_states


def _run_loop(layer: keras.layers.RNN, step: _Step, sequences: tf.Tensor, starts: Tensors, mask: Element) -> _Loop:
    examples, length = dims(sequences)[:2]
    templates = step(sequences[:, 0], starts)  # Only their shapes are read.
    nudges = [tf.zeros([length, examples, *dims(like)[1:]], like.dtype) for like in templates]
    inputs, nudge_arrays = _by_step(_swap_time(sequences)), list(map(_by_step, nudges))
    if mask is not None:
        mask = tf.transpose(tf.reshape(tf.cast(mask, tf.bool), [examples, length]))
        if layer.go_backwards:
            mask = tf.reverse(mask, [0])

    def advance(time: tf.Tensor, before: Tensors, kept: list[tf.TensorArray]) -> Element:
        results, own_nudges = step(inputs.read(time), before[1:]), [array.read(time) for array in nudge_arrays]
        differentiate_only(before + own_nudges)
        # Unlike `+` and `tf.where`, these two ops never broadcast, so their gradients need no shapes.
        after = step.output_and_states([tf.add_n(pair) for pair in zip(results, own_nudges, strict=True)])
        if mask is not None:
            is_real = tf.gather(mask, time)
            if layer.zero_output_for_mask:
                before = [tf.zeros_like(after[0]), *before[1:]]
            after = [tf.compat.v1.where(is_real, new, old) for new, old in zip(after, before, strict=True)]
        after = [tf.ensure_shape(new, old.shape) for new, old in zip(after, first, strict=True)]
        to_keep = [*map(tf.stop_gradient, before[1:]), after[0]]
        return time + 1, after, [array.write(time, own) for array, own in zip(kept, to_keep, strict=False)]

    first = [tf.zeros_like(nudges[0][0]), *starts]
    kept_like = starts + first[: int(layer.return_sequences)]
    arrays = [tf.TensorArray(like.dtype, length, element_shape=like.shape) for like in kept_like]
    _, last, arrays = tf.while_loop(
        lambda time, *_: time < length, advance, (tf.constant(0), first, arrays), maximum_iterations=length
    )
    stacked = [array.stack() for array in arrays]
    if layer.return_sequences:
        last[0] = tf.ensure_shape(_swap_time(stacked.pop()), [*sequences.shape[:2], *first[0].shape[1:]])
    return _Loop(last, stacked, nudges)


def slices_its_gates(cell: keras.Layer) -> bool:
    """Return whether it is a GRU cell with the usual settings, which `gru_step` covers."""
    if type(cell) is not keras.layers.GRUCell or not cell.built:
        return False
    return cell.implementation == 2 and cell.reset_after and cell.use_bias and not cell.recurrent_dropout


def gru_step(
    cell: keras.layers.GRUCell, _: Callable[..., Element], inputs: tf.Tensor, states: Element, training: bool = False
) -> tuple[tf.Tensor, Element]:
    """Return what the cell's `call` does, with a split in place of three slices, whose gradients are slow."""
    state = leaves(states)[0]
    if training and 0 < cell.dropout < 1:
        inputs = inputs * cell.get_dropout_mask(inputs)
    biases = [tf.squeeze(row, 0) for row in tf.split(keras.ops.convert_to_tensor(cell.bias), 2)]
    x_update, x_reset, x_new = tf.split(tf.nn.bias_add(keras.ops.matmul(inputs, cell.kernel), biases[0]), 3, -1)
    update, reset, new = tf.split(tf.nn.bias_add(keras.ops.matmul(state, cell.recurrent_kernel), biases[1]), 3, -1)
    update, reset = cell.recurrent_activation(x_update + update), cell.recurrent_activation(x_reset + reset)
    state = update * state + (1 - update) * cell.activation(x_new + reset * new)
    if tf.nest.is_nested(states):
        return state, [state]
    return state, state


def _by_step(tensor: tf.Tensor) -> tf.TensorArray:
    return tf.TensorArray(tensor.dtype, dims(tensor)[0], element_shape=tensor.shape[1:]).unstack(tensor)


def _swap_time(tensor: tf.Tensor) -> tf.Tensor:
    return tf.transpose(tensor, [1, 0, *range(2, tensor.shape.rank)])


def _folded(time_first: tf.Tensor) -> tf.Tensor:
    """Return a row for each step of each example, with an example's rows together."""
    return merge_axes(_swap_time(time_first), 2, *[1] * (time_first.shape.rank - 2))
