"""The lines of a tf.data pipeline that hold back an epoch's first batch or shape its batches, and their fixes."""

import statistics
from collections.abc import Mapping, Sequence

import tensorflow as tf

from dsource.pipeline.lengths import finite_length, yields_batches
from dsource.pipeline.tfdata.stage import TfStage
from dsource.profiling.probes.base import Pause, Remedy, line_of
from dsource.profiling.probes.sampling import hot_lines
from dsource.profiling.probes.tfdata.costs import Cost
from dsource.reading import BackgroundPass
from dsource.usercode import Line, other_frames, user_line

# A buffer that takes less of the pause than this to fill is not its cause.
_EXPLAINS = 0.4
# Making an iterator over arrays in memory can take this long on a busy machine.
_USUAL_SETUP = 1.0


def filling_shuffle(root: TfStage, costs: Mapping[TfStage, Cost], pause_ms: float) -> Pause | None:
    """Return the shuffle whose buffer takes longest to fill, if that explains the pause."""
    fill_ms = {stage: _fill_ms(stage, costs) for stage in root.data_stages("shuffle")}
    if not fill_ms or max(fill_ms.values()) < _EXPLAINS * pause_ms:
        return None
    shuffle = max(fill_ms, key=fill_ms.__getitem__)
    source = shuffle.trunk()[0]
    if yields_batches(shuffle):
        fix = "This shuffle waits for a buffer of finished batches."
    else:
        fix = "This shuffle waits for a buffer of finished examples."
    if source.traits.may_wait or any(stage.inner for stage in shuffle.trunk()):
        small = max(2, _held(shuffle) // 20)
        fix += f" Shuffle the files or keys before they are read, and make this one .shuffle({small})."
    elif any(stage.functions for stage in shuffle.trunk()):
        size = finite_length(source) or 10_000
        fix += f" Remove it, and put .shuffle({size}) straight after {source.called}, ahead of the slow stages."
    else:
        fix += f" Shuffle the arrays once, and make this one .shuffle({max(2, _held(shuffle) // 20)})."
    return Pause(line_of(shuffle), fix, is_early_work=True)


def setting_up(root: TfStage, pause: float) -> Pause | None:
    """Return the line of Python that runs before the first batch, or else the source. It may start an epoch."""
    source = root.trunk()[0]
    if any(stage.effects.runs_python for stage in root.walk()):
        bystanders = set(other_frames())
        in_python: list[bool] = []  # for each sample before the first batch

        def callbacks() -> list[int]:
            if reading.count:
                return []
            found = [each for each, frame in other_frames().items() if each not in bystanders and user_line(frame)]
            in_python.append(bool(found))
            return found

        with BackgroundPass(root.dataset).running() as reading:
            parts = hot_lines(callbacks, pause)
        if parts and parts[0].file and parts[0].line and parts[0].share * statistics.fmean(in_python) > _EXPLAINS:
            fix = "This runs again at the start of each epoch. Do it once, before the data set is made."
            return Pause(Line(parts[0].file, parts[0].line), fix)
    if pause < _USUAL_SETUP:
        return None
    steps = finite_length(root) or "the number of batches"
    fix = f"Start the pipeline only once: end it with .repeat(), and pass steps_per_epoch={steps} to fit."
    return Pause(line_of(source), fix)


def _held(shuffle: TfStage) -> int:
    """Return how many elements the full buffer holds."""
    size, length = shuffle.arguments.get("buffer_size", -1), finite_length(shuffle)
    if size <= 0:
        return length or 1
    return min(size, length or size)


def _fill_ms(shuffle: TfStage, costs: Mapping[TfStage, Cost]) -> float:
    earlier = [costs[stage] for stage in shuffle.walk(inner=True) if stage in costs]
    if not earlier:
        return 0.0
    return _held(shuffle) * sum(cost.own_ms for cost in earlier) / (earlier[-1].elements or 1)


def shaping(root: TfStage, lengths: Sequence[int]) -> Remedy:
    """Return the stage that gives the batches their length, and how to pad to `lengths` or to the longest example."""
    trunk = root.trunk()
    batching = next(
        (stage for stage in reversed(trunk) if stage.traits.batches or stage.kind == "group_by_window"), None
    )
    stage = batching or trunk[0]
    size = (batching and batching.arguments.get("batch_size")) or 32
    if not lengths:
        stage = _fixes_length(trunk) or stage
        if stage.kind == "padded_batch":
            fix = "Pad to each batch's longest example: remove padded_shapes, or give None for the length."
        elif stage.kind == "from_tensor_slices" or not (stage.site and stage.site.is_users):
            fix = (
                "Keep the sequences unpadded, and pad each batch to its longest: tf.data.Dataset.from_tensor_slices("
                f"(tf.ragged.constant(sequences), labels)).map(lambda x, y: (x, y)).padded_batch({size})."
            )
        else:
            fix = f"Leave the examples unpadded here, and batch them with .padded_batch({size})."
        return Remedy(line_of(stage), fix)
    if batching is None or batching.kind not in ("padded_batch", "group_by_window"):
        fix = (
            f"Pad each batch to the next of the lengths {list(lengths)}, with tf.pad in a .map after this stage, so "
            "that the step compiles once for each."
        )
        return Remedy(line_of(stage), fix)
    fix = (
        "Pad to a few lengths: batch with .bucket_by_sequence_length(lambda x, *_: tf.shape(x)[0], "
        f"{[length + 1 for length in lengths]}, [{size}] * {len(lengths) + 1}, pad_to_bucket_boundary=True). "
        "The last boundary must exceed your longest example."
    )
    return Remedy(line_of(stage), fix)


def _fixes_length(trunk: list[TfStage]) -> TfStage | None:
    """Return the last stage at which the elements take the fixed size that they end with."""
    final = _sizes(trunk[-1])
    if not final:
        return None
    longest = max(final)
    for stage in reversed(trunk):
        if not stage.inputs or longest not in _sizes(stage.inputs[0]) + _first_sizes(stage.inputs[0]):
            return stage
    return None


def _shapes(stage: TfStage) -> list[list[int | None]]:
    specs = tf.nest.flatten(stage.dataset.element_spec)
    return [spec.shape.as_list() for spec in specs if isinstance(spec, tf.TensorSpec) and spec.shape.rank]


def _sizes(stage: TfStage) -> list[int]:
    return [shape[1] for shape in _shapes(stage) if len(shape) > 1 and shape[1]]


def _first_sizes(stage: TfStage) -> list[int]:
    return [shape[0] for shape in _shapes(stage) if shape[0]]
