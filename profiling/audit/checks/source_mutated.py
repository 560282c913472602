"""Reading or training that changes the stored data, so that each epoch starts from the last one's results."""

import itertools

import numpy as np

from dsource import nest
from dsource.elements import is_a, is_tf_dataset
from dsource.profiling.audit.evidence import Evidence, ModeData
from dsource.profiling.audit.holdings import HeldArray, Holdings
from dsource.profiling.audit.lines import line_like, runs_users_code
from dsource.profiling.audit.mutation import Trial, short_name
from dsource.profiling.audit.registry import APPLIED, CannotTell, Fault, Outcomes, Remark, Suspicion, check
from dsource.profiling.audit.watch import Watched, holder_of
from dsource.reading import pulsing

_FIX = "Change a copy: `.copy()` or `.clone()` what you take from the data set, or write `x = x / 255` for `x /= 255`."
_IN_PLACE = (
    r"^[\w.\[\]:, ']+ ([*/]|//)= |\.[a-z]+_\(|\bout=|inplace=True",
    r"^[\w.\[\]:, ']+ [-+]= (?!1$)|^\w+\[.*\] = ",
)
_BATCHES = 8


@check("source-mutated")
def source_mutated(evidence: Evidence) -> Outcomes:
    watched = evidence.training.watched
    for data in evidence.labelled:
        holders = _holders(data)
        if not holders:
            continue
        yield APPLIED
        trial = watched.trial_of(data.by_index)
        if trial and trial.changed:
            yield _proved(data, trial)
        elif trial and trial.is_repeatable:
            yield from _while_training(data, watched)
        else:
            yield from list(_while_reading(data, holders)) or _while_training(data, watched)


def _holders(data: ModeData) -> list[object]:
    """Return the Python objects that the examples come from. A tf.data graph cannot write to its own tensors."""
    if not runs_users_code(data):
        return []
    if is_tf_dataset(data.root.dataset):
        stages = [stage for stage in data.root.walk(inner=True) if stage.effects.runs_python]
        return [getattr(function, "python", None) for stage in stages for function in stage.functions]
    return [data.inputs.source, holder_of(data.users_object)]


def _is_read_in_copies(data: ModeData) -> bool:
    """Return whether each epoch is read by new processes, whose changes end with them."""
    loader = data.users_object
    if is_a(loader, "torch", "DataLoader"):
        return bool(getattr(loader, "num_workers", 0)) and not getattr(loader, "persistent_workers", False)
    return False


def _proved(data: ModeData, trial: Trial) -> Fault | Remark:
    message = f"Reading {data.mode} examples changes `{trial.changed}`, so that the same index gives other values "
    message = f"{message}each time. {trial.example}".strip()
    if _is_read_in_copies(data):
        return Remark(f"{message} That does no harm only as long as each epoch has new worker processes.")
    return Fault(message, _FIX, data.root.trunk()[0], data.mode, trial.line or line_like(data, *_IN_PLACE))


def _while_reading(data: ModeData, holders: list[object]) -> Outcomes:
    """Where the epochs differ, read a few more batches and see whether examples that are stored change."""
    if len(data.epochs) > 1 and data.first.complete and not data.epochs[1].count_absent_from(data.first, whole=True):
        return
    if _is_read_in_copies(data):
        return
    if data.used_up and data.first.complete:
        yield CannotTell("the data can be read only once")
        return
    holdings = Holdings(*holders)
    size = max(data.first.batch_sizes)
    count = min(_BATCHES * max(1, 32 // size), len(data.first.batch_sizes) - 1)  # It stops short of `on_epoch_end`.
    data.inputs.run(lambda: sum(1 for _ in pulsing(itertools.islice(data.inputs.batches, count))))
    changed = _changed_examples(holdings, size)
    if changed:
        yield Suspicion(
            f"Reading {data.mode} examples changes the values in `{short_name(changed.name)}` in place, and does so "
            "again in each epoch.",
            _FIX,
            data.root.trunk()[0],
            data.mode,
            line_like(data, *_IN_PLACE),
        )


def _changed_examples(holdings: Holdings, batch_size: int) -> HeldArray | None:
    """Return an array whose examples have changed. One that a single batch fills is a buffer, and is meant to."""
    for array in holdings.arrays:
        is_large = len(array.live) > 2 * batch_size or array.spread > array.live.size or "[" in array.name
        is_indices = array.live.ndim == 1 and array.live.dtype.kind in "iub"
        if is_large and not is_indices and (rows := array.changed_rows()).size and not array.was_blank(rows):
            return array
    return None


def _while_training(data: ModeData, watched: Watched) -> Outcomes:
    """Batches that are views of the stored arrays let the loop's own arithmetic write to those."""
    changed = watched.effects_on(data.users_object).overwritten
    if not changed or data.used_up:
        return
    leaves = [leaf for leaf in nest.flatten(data.inputs.peek()) if isinstance(leaf, np.ndarray)]
    views = [array for array in changed if any(np.may_share_memory(leaf, array.live) for leaf in leaves)]
    line = line_like(data, *_IN_PLACE)
    if views and line:
        yield Suspicion(
            f"The {data.mode} batches are views of `{short_name(views[0].name)}`, whose values changed while the "
            "script trained. Each epoch then starts from the last one's results.",
            _FIX,
            mode=data.mode,
            line=line,
        )
