"""From a finished search to the parts of its report."""

import contextlib
import functools
import itertools

from dsource.profiling.reports.tuning import Change, Rejection
from dsource.profiling.tuning.augmentation import Move, find_move
from dsource.profiling.tuning.contest import LEAST_GAIN
from dsource.profiling.tuning.gains import Speed, Timed, capped, gains, measure_speeds
from dsource.profiling.tuning.plan import Step
from dsource.profiling.tuning.reader import OutOfTimeError
from dsource.profiling.tuning.results import Results, rejection_of
from dsource.profiling.tuning.search import Win
from dsource.profiling.tuning.session import Session
from dsource.profiling.tuning.trainer import Consume, Trainer

_SWITCHES = {"reorder": "--reorder", "cache_python": "--cache-python"}
_COST_MOVES = "The layers' cost moves into the training step, and is not counted here. Pass --model to measure it."


def pipeline_results(session: Session, trainer: Trainer | None) -> Results:
    search = session.search
    if not session.can_read:
        return Results(notes=tuple(session.situation.notes.values()))
    move = find_move(search.plan, session.situation)
    plans = [session.original, *(win.proposal.plan for win in (*search.wins, *search.offers))]
    pipelines: list[Timed] = [functools.partial(_time, session, plan, None) for plan in plans]
    if move:
        pipelines.append(functools.partial(_time, session, move.plan, move if trainer and trainer.is_model else None))
    speeds = measure_speeds(pipelines, session.reader, trainer.consume if trainer else None) or _as_searched(
        session, trainer
    )
    if not speeds:
        return Results(notes=tuple(session.situation.notes.values()))
    ladder, others = speeds[: len(search.wins) + 1], speeds[len(search.wins) + 1 :]
    offers = [_change(win, ladder[-1], speed, is_offer=True) for win, speed in zip(search.offers, others, strict=False)]
    rejected = list(search.rejected)
    if move and len(others) > len(search.offers):
        verdict = _moved(move, ladder[-1], others[-1], trainer)
        offers += [verdict] if isinstance(verdict, Change) else []
        rejected += [verdict] if isinstance(verdict, Rejection) else []
    return Results(
        before=ladder[0],
        after=ladder[-1],
        changes=tuple(_change(win, *pair) for win, pair in zip(search.wins, itertools.pairwise(ladder), strict=True)),
        offers=tuple(offers),
        rejected=tuple(rejected),
        verification=_verification(session),
        notes=tuple(session.situation.notes.values()),
    )


def _time(session: Session, plan: Step, move: Move | None, seconds: float, consume: Consume | None) -> float:
    return session.timer(plan, seconds, move.into(consume) if move and consume else consume).ms


def _as_searched(session: Session, trainer: Trainer | None) -> list[Speed]:
    search = session.search
    with contextlib.suppress(OutOfTimeError):
        times = [search.timing(session.original).ms]
        for win in search.wins:
            times.append(times[-1] / win.gain)
        times += [times[-1] / win.gain for win in search.offers]
        session.situation.note("There was no time to measure the gains afresh, so they are rough. Raise --duration.")
        return [capped(ms, trainer.step_ms if trainer else None) for ms in times]
    return []


def _change(win: Win, before: Speed, after: Speed, is_offer: bool = False) -> Change:
    gain, whole = gains(before, after)
    proposal = win.proposal
    missing = [flag for name, flag in _SWITCHES.items() if is_offer and name in proposal.needs]
    return Change(
        rewrite=win.rewrite,
        title=proposal.title,
        edits=proposal.edits,
        gain=gain,
        end_to_end_gain=whole,
        caveat=proposal.caveat,
        switch=" ".join(missing) or None,
    )


def _moved(move: Move, before: Speed, after: Speed, trainer: Trainer | None) -> Change | Rejection:
    gain, whole = gains(before, after)
    is_counted = bool(trainer and trainer.is_model)
    if (deciding := whole if is_counted and whole else gain) < LEAST_GAIN:
        reason = f"No gain {'end to end' if is_counted else 'beyond noise'} ({deciding:.2f}×)."
        return rejection_of("augment-in-model", move.title, reason, move.edit)
    caveat = "The layers then run on the model's device, and only in training." if is_counted else _COST_MOVES
    if trainer and trainer.consumer.backend not in (None, "tensorflow"):
        caveat += f" They were timed as TensorFlow ops, and may cost more or less on {trainer.consumer.backend}."
    return Change(
        rewrite="augment-in-model",
        title=move.title,
        edits=(move.edit,),
        gain=gain,
        end_to_end_gain=whole,
        caveat=caveat,
    )


def _verification(session: Session) -> str | None:
    wins = session.search.wins
    if any("reorder" in win.proposal.needs for win in wins):
        return "The same examples in another order, as --reorder allows; each change was checked on a sample."
    if not wins:
        return None
    count = session.verifier.compared
    return f"The same elements in the same order, and random stages still random; checked on the first {count}."
