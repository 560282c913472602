"""From a finished search to the parts of its report. The gains are timed afresh."""

import dataclasses
import functools
from typing import Any

from dsource.profiling.reports.tuning import Change, Edit
from dsource.profiling.tuning.changes import Results, edit_line, rejection_of
from dsource.profiling.tuning.safety.hazard import Hazard
from dsource.profiling.tuning.search import Search, Win
from dsource.profiling.tuning.speeds import Speed, measure_speeds

_SWITCHES = {"reorder": "--reorder", "cache_python": "--cache-python"}


def results_of(search: Search[Any, Any], seconds: float, original_ms: float | None = None) -> Results | None:
    """Return None if not even the original could be timed. `original_ms` is its time as the search saw it."""
    wins, timed_offers = list(search.wins), [win for win in search.offers if win.gain and not win.hazard]
    plans = [search.original, *(win.fix.plan for win in (*wins, *timed_offers))]
    pipelines = [functools.partial(search.time, plan) for plan in plans]
    numbered = enumerate((*wins, *timed_offers), 1)
    fills = {index: min(index - 1, len(wins)) for index, win in numbered if win.fix.adds_cache}
    speeds = measure_speeds(pipelines, seconds, search.trainer, fills)
    if not speeds and original_ms:
        speeds = _speeds_as_searched(search, original_ms, timed_offers)
    if not speeds:
        return None
    best = speeds[len(wins)]
    offered = dict(zip(timed_offers, speeds[len(wins) + 1 :], strict=True))
    offers = [_offer(search, win, best, offered.get(win)) for win in search.offers]
    rejected = list(search.rejected.values())
    while len(wins) > 1 and not speeds[len(wins)].beats(speeds[len(wins) - 1]):
        last = wins.pop()
        gain, _ = speeds[len(wins) + 1].gains_over(speeds[len(wins)])
        reason = f"Timed afresh, it gains nothing ({gain:.2f}×)."
        rejected.insert(0, rejection_of(last.rewrite, last.fix.title, reason, last.fix.edits[0]))
    reorders = any("reorder" in win.fix.needs for win in wins)
    same = "The same examples in another order" if reorders else "The same elements in the same order"
    return Results(
        before=speeds[0],
        after=speeds[len(wins)],
        changes=tuple(_change(win, speeds[index], speeds[index + 1]) for index, win in enumerate(wins)),
        offers=tuple(offers),
        rejected=tuple(rejected),
        verification=f"{same}, and what was random still is; each fix was checked on a sample." if wins else None,
        notes=tuple(search.notes.values()),
        operations=tuple(win.fix.operations for win in wins),
        reorders=reorders,
    )


def _speeds_as_searched(search: Search[Any, Any], original_ms: float, offers: list[Win[Any]]) -> list[Speed]:
    times = [original_ms]
    for win in search.wins:
        times.append(times[-1] / (win.gain or 1))
    times += [times[-1] / (win.gain or 1) for win in offers]
    search.note("There was no time to measure the gains afresh, so they are rough. Raise --duration.")
    return [Speed.estimated(ms, search.trainer) for ms in times]


def _change(win: Win[Any], before: Speed, after: Speed) -> Change:
    gain, whole = after.gains_over(before)
    fix = win.fix
    return Change(
        rewrite=win.rewrite, title=fix.title, edits=fix.edits, gain=gain, end_to_end_gain=whole, caveat=fix.caveat
    )


def _offer(search: Search[Any, Any], win: Win[Any], best: Speed, speed: Speed | None) -> Change:
    """Code that may race is not run again, so its gain is that which the search saw."""
    if speed:
        change = _change(win, best, speed)
    elif win.gain and win.fix.overlaps_step and best.end_to_end_ms:
        change = _change(win, best, Speed(best.input_ms, best.end_to_end_ms / win.gain))
    elif win.gain:
        change = _change(win, best, Speed.estimated(best.input_ms / win.gain, search.trainer))
    else:
        change = dataclasses.replace(_change(win, best, best), end_to_end_gain=None)
    hazard, needs = win.hazard, set(win.fix.needs)
    if hazard:
        change = dataclasses.replace(change, edits=(*_cure_of(hazard), *change.edits))
    if hazard and hazard.only_redraws:
        change = dataclasses.replace(change, caveat=hazard.reason)
        hazard, needs = None, needs | {"reorder"}
    if hazard or win.obstacle:
        return dataclasses.replace(change, obstacle=hazard.reason if hazard else win.obstacle)
    return dataclasses.replace(change, switch=" ".join(flag for name, flag in _SWITCHES.items() if name in needs))


def _cure_of(hazard: Hazard) -> list[Edit]:
    """Return the line of the shared state, with what to do about it."""
    if hazard.only_redraws:
        return []
    instruction = hazard.cure or "This line is what keeps the fix from being safe."
    if hazard.line:
        return [edit_line(*hazard.line, instruction, hazard.code)]
    return [Edit(instruction=instruction, code=hazard.code)] if hazard.cure else []
