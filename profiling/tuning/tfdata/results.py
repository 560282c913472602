"""From a finished search to the parts of its report."""

import dataclasses
import functools

from dsource.profiling.reports.tuning import Change, Rejection
from dsource.profiling.tuning.changes import NO_GAIN, Results, rejection_of
from dsource.profiling.tuning.speeds import LEAST_GAIN, Speed, Timing, Trainer, measure_speeds
from dsource.profiling.tuning.tfdata.augmentation import Move, find_move
from dsource.profiling.tuning.tfdata.plan import PlanStage
from dsource.profiling.tuning.tfdata.search import Search, Win
from dsource.reading import OutOfTimeError

_SWITCHES = {"reorder": "--reorder", "cache_python": "--cache-python"}
_COST_MOVES = "The layers' cost moves into the training step, and is not counted here. Pass --model to measure it."


def results_of(search: Search, seconds: float) -> Results | None:
    """Time the original, the wins and the offers afresh. Return None if not even the original could be timed."""
    move = find_move(search.plan, search.situation)
    plans = [search.original, *(win.proposal.plan for win in (*search.wins, *search.offers))]
    pipelines = [functools.partial(_time, search, plan, None) for plan in plans]
    if move:
        pipelines.append(functools.partial(_time, search, move.plan, move))
    wins = enumerate((*search.wins, *search.offers), 1)
    fills = {index: min(index - 1, len(search.wins)) for index, win in wins if win.proposal.replayed}
    speeds = measure_speeds(pipelines, seconds, search.trainer, fills) or _speeds_as_searched(search)
    if not speeds:
        return None

    changes = [_change(win, speeds[index], speeds[index + 1]) for index, win in enumerate(search.wins)]
    best, *others = speeds[len(search.wins) :]
    offers = []
    for win, speed in zip(search.offers, others, strict=False):
        switch = " ".join(flag for name, flag in _SWITCHES.items() if name in win.proposal.needs)
        offers.append(_change(win, best, speed, None if win.obstacle else switch))
    rejected = list(search.rejected.values())
    if move and len(others) > len(search.offers):
        outcome = _judge_move(move, best, others[-1], search.trainer)
        if isinstance(outcome, Change):
            offers.append(outcome)
        else:
            rejected.append(outcome)
    return Results(
        before=speeds[0],
        after=best,
        changes=tuple(changes),
        offers=tuple(offers),
        rejected=tuple(rejected),
        verification=_verification(search),
        notes=tuple(search.situation.notes.values()),
        operations=tuple(win.proposal.operations for win in search.wins),
        reorders=any("reorder" in win.proposal.needs for win in search.wins),
    )


def _time(search: Search, plan: PlanStage, move: Move | None, seconds: float, trainer: Trainer | None) -> Timing:
    if move and trainer and trainer.consumer.backend:
        trainer = dataclasses.replace(trainer, prepare=move.augment)
    return search.timer.time(plan, seconds, trainer)


def _speeds_as_searched(search: Search) -> list[Speed]:
    try:
        times = [search.timing(search.original).ms]
    except OutOfTimeError:
        return []
    for win in search.wins:
        times.append(times[-1] / win.gain)
    times += [times[-1] / win.gain for win in search.offers]
    search.situation.note("There was no time to measure the gains afresh, so they are rough. Raise --duration.")
    return [Speed.estimated(ms, search.trainer) for ms in times]


def _change(win: Win, before: Speed, after: Speed, switch: str | None = None) -> Change:
    gain, whole = after.gains_over(before)
    return Change(
        rewrite=win.rewrite,
        title=win.proposal.title,
        edits=win.proposal.edits,
        gain=gain,
        end_to_end_gain=whole,
        caveat=win.proposal.caveat,
        switch=switch,
        obstacle=win.obstacle,
    )


def _judge_move(move: Move, before: Speed, after: Speed, trainer: Trainer | None) -> Change | Rejection:
    """Judge it end to end if there is a model, whose step then pays for the layers."""
    rewrite = "augment-in-model"
    gain, whole = after.gains_over(before)
    backend = trainer and trainer.consumer.backend
    deciding, reason, caveat = gain, NO_GAIN.format(gain), _COST_MOVES
    if backend and whole:
        deciding, reason = whole, f"No gain end to end ({whole:.2f}×)."
        caveat = "The layers then run on the model's device, and only in training."
    if backend not in (None, "tensorflow"):
        caveat += f" They were timed as TensorFlow ops, and may cost more or less on {backend}."
    if deciding < LEAST_GAIN:
        return rejection_of(rewrite, move.title, reason, move.edit)
    return Change(
        rewrite=rewrite, title=move.title, edits=(move.edit,), gain=gain, end_to_end_gain=whole, caveat=caveat
    )


def _verification(search: Search) -> str | None:
    if not search.wins:
        return None
    if any("reorder" in win.proposal.needs for win in search.wins):
        return "The same examples in another order, as --reorder allows; each change was checked on a sample."
    count = search.verifier.compared
    return f"The same elements in the same order, and random stages still random; checked on the first {count}."
