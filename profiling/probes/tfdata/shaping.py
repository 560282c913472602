"""The line of a tf.data pipeline that gives its batches their length, and how to pad them less or more evenly."""

import inspect
from collections.abc import Iterator, Sequence

import tensorflow as tf

from dsource.elements import is_a
from dsource.pipeline.construction import constructed_at
from dsource.pipeline.lengths import yields_batches
from dsource.pipeline.tfdata.functions import TracedFunction, line_of_op
from dsource.pipeline.tfdata.stage import TfStage
from dsource.profiling.probes.base import Remedy, line_of

_PADS = {"Pad", "PadV2"}
_FILLS = {"Fill", "ZerosLike", "Tile"}
_USUAL_BATCH_SIZE = 32


def less_padding(root: TfStage) -> Remedy:
    """Return the line that pads to a fixed length, and how to pad each batch only to its longest example."""
    batching = _batching(root)
    stage = _padder(root) or batching or root.trunk()[0]
    size = _batch_size(batching)
    if stage.kind == "padded_batch":
        fix = "Pad to each batch's longest example: remove padded_shapes, or give None for the length."
        return Remedy(line_of(stage), fix)
    if stage.kind == "from_tensor_slices" or line_of(stage) is None:
        fix = (
            "Keep the sequences unpadded, and pad each batch to its longest: tf.data.Dataset.from_tensor_slices("
            f"(tf.ragged.constant(sequences), labels)).map(lambda x, y: (x, y)).padded_batch({size})."
        )
        return Remedy(line_of(stage), fix)

    op = stage.function and _padding_op(stage.function)
    layer = stage.function and _fixed_vectorizer(stage.function)
    line = constructed_at(layer) or (op and line_of_op(op)) or line_of(stage)
    change = "Remove output_sequence_length from TextVectorization" if layer else "Leave the examples unpadded here"
    is_on_batches = batching is None or (stage is not batching and yields_batches(stage))
    if is_on_batches and layer:
        return Remedy(line, f"{change}. It then pads each batch only to its longest text.")
    if is_on_batches:
        return Remedy(line, "Pad each batch here only to its own longest example, and not to a fixed length.")
    if batching and batching.kind != "batch":
        return Remedy(line, f"{change}. {batching.called} already pads each batch to its longest example.")
    return Remedy(line, f"{change}, and batch with .padded_batch({size}).")


def few_shapes(root: TfStage, lengths: Sequence[int]) -> Remedy:
    """Return the stage that gives each batch a length of its own, and how to pad to the next of `lengths`."""
    trunk, batching = root.trunk(), _batching(root)
    first = batching or trunk[0]
    # Texts have no length until a later map splits them.
    stage = next((later for later in trunk[trunk.index(first) :] if _has_open_length(later)), first)
    if stage.kind in ("padded_batch", "group_by_window"):
        fix = (
            "Pad to a few lengths: batch with .bucket_by_sequence_length(lambda x, *_: tf.shape(x)[0], "
            f"{[length + 1 for length in lengths]}, [{_batch_size(stage)}] * {len(lengths) + 1}, "
            "pad_to_bucket_boundary=True). The last boundary must exceed your longest example."
        )
    else:
        fix = (
            f"Pad each batch to the next of the lengths {list(lengths)}, with tf.pad in a .map after this stage, so "
            "that the step compiles once for each."
        )
    return Remedy(line_of(stage), fix)


def _batching(root: TfStage) -> TfStage | None:
    last_first = reversed(root.trunk())
    return next((stage for stage in last_first if stage.traits.batches or stage.kind == "group_by_window"), None)


def _batch_size(batching: TfStage | None) -> int:
    return (batching and batching.arguments.get("batch_size")) or _USUAL_BATCH_SIZE


def _padder(root: TfStage) -> TfStage | None:
    """Return the last stage that pads, or else the one at which the elements take the fixed size that they end with."""
    longest = max((size for shape in _shapes(root) for size in shape[1:2] if size), default=None)
    for stage in _from_last_to_first(root):
        if stage.function and (_padding_op(stage.function) or _fixed_vectorizer(stage.function)):
            return stage
        is_given = any(_has_size(feeder, longest) for feeder in stage.data_inputs)
        if _has_size(stage, longest) and not is_given:
            return stage
    return None


def _from_last_to_first(stage: TfStage) -> Iterator[TfStage]:
    """At a join the first branch comes first, since it holds the features."""
    yield stage
    for feeder in stage.data_inputs:
        yield from _from_last_to_first(feeder)


def _padding_op(function: TracedFunction) -> tf.Operation | None:
    return next(filter(_pads_to_a_length, function.concrete.graph.get_operations()), None)


def _pads_to_a_length(op: tf.Operation) -> bool:
    """Return whether the op evens out lengths. A border of fixed width around a fixed size does not."""
    if op.type in _PADS:
        amounts, shape = tf.get_static_value(op.inputs[1]), op.inputs[0].shape
        if amounts is None or shape.rank is None:
            return True
        return any(size is None and amount.any() for size, amount in zip(shape, amounts, strict=True))
    if op.type == "ConcatV2":
        return any(part.op.type in _FILLS and not part.shape.is_fully_defined() for part in op.inputs)
    if op.type == "RaggedTensorToTensor":
        return any(op.outputs[0].shape[1:2])
    return False


def _fixed_vectorizer(function: TracedFunction) -> object | None:
    """Return the TextVectorization with an output_sequence_length that the function is, or refers to."""
    used = [function.python]
    if inspect.isfunction(function.python):
        variables = inspect.getclosurevars(function.python)
        used += [*variables.nonlocals.values(), *variables.globals.values()]
    layers = (each for each in used if is_a(each, "keras", "TextVectorization"))
    return next((layer for layer in layers if getattr(layer, "_output_sequence_length", None)), None)


def _shapes(stage: TfStage) -> list[list[int | None]]:
    specs = tf.nest.flatten(stage.dataset.element_spec)
    return [spec.shape.as_list() for spec in specs if isinstance(spec, tf.TensorSpec) and spec.shape.rank]


def _has_size(stage: TfStage, size: int | None) -> bool:
    """Return whether that is the length of its examples, batched or not."""
    return size is not None and any(size in shape[:2] for shape in _shapes(stage))


def _has_open_length(stage: TfStage) -> bool:
    specs = [spec for spec in tf.nest.flatten(stage.dataset.element_spec) if isinstance(spec, tf.TensorSpec)]
    return any(spec.shape.rank is None or None in spec.shape.as_list()[1:] for spec in specs)
