"""The lines of a tf.data pipeline that hold back an epoch's first batch, and their fixes."""

import statistics
from collections.abc import Mapping

from dsource.pipeline.lengths import finite_length, yields_batches
from dsource.pipeline.tfdata.stage import TfStage
from dsource.profiling.probes.base import Pause, line_of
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
