"""The forecast as the rows of a report, and the sentences that say what it does not cover."""

import collections
from collections.abc import Hashable, Iterator, Mapping
from pathlib import Path
from typing import Any

from dsource.cells import place as place_name
from dsource.explain import source_line, summary
from dsource.profiling.rehearsal.endings import Ending
from dsource.profiling.rehearsal.fits import Fit
from dsource.profiling.rehearsal.forecast import Entry
from dsource.profiling.rehearsal.outcome import Outcome
from dsource.profiling.rehearsal.record import all_loops, loops_in
from dsource.profiling.reports.profile import AccountRow, FitShare
from dsource.usercode import Line, failing_line

# Smaller rows of one part become one, without a line.
_LEAST_SHARE = 0.005
# With more trainings than this, they share the rows of their input, step and validation.
_MOST_FITS_APART = 3


def account_of(outcome: Outcome, input_lines: Mapping[Fit, Line | None]) -> tuple[AccountRow, ...]:
    """Return the rows, largest first. `input_lines` has the slow line of each loader that was looked into."""
    forecast = outcome.forecast
    total, is_known = forecast.seconds(), not _has_endless_loop(outcome)
    groups: dict[Hashable, dict[Entry, float]] = collections.defaultdict(dict)
    for entry, seconds in forecast.costs.items():
        groups[_row_of(entry, is_by_fit=len(outcome.fits) <= _MOST_FITS_APART)][entry] = seconds
    for key in [key for key in groups if sum(groups[key].values()) < _LEAST_SHARE * total]:
        small = groups.pop(key)
        groups[next(iter(small)).place.part, "small"] |= small
    rows = []
    for key, group in groups.items():
        seconds, hottest = sum(group.values()), max(group, key=group.__getitem__)
        part, line, name = hottest.place.part, hottest_line(group), hottest.place.name
        if part == "input" and hottest.fit:
            line = input_lines.get(hottest.fit) or line
        if key == (part, "small"):
            line, name = None, ""
        length = seconds if is_known else None
        name_of_callback = name if part == "callback" and name else None
        if seconds > 0:
            rows.append(
                AccountRow(part=part, share=seconds / total, seconds=length, name=name_of_callback, **_at(line))
            )
    return tuple(sorted(rows, key=lambda row: -row.share))


def hottest_line(costs: Mapping[Entry, float]) -> Line | None:
    by_line: dict[Line, float] = collections.defaultdict(float)
    for entry, seconds in costs.items():
        if entry.place.line:
            by_line[entry.place.line] += seconds
    return max(by_line, key=by_line.__getitem__, default=None)


def fit_shares(outcome: Outcome, profiled: Fit) -> tuple[FitShare, ...]:
    forecast, is_known = outcome.forecast, not _has_endless_loop(outcome)
    return tuple(
        FitShare(
            share=forecast.seconds(fit) / forecast.seconds(),
            seconds=forecast.seconds(fit) if is_known else None,
            steps=round(forecast.steps[fit]) if is_known else None,
            is_profiled=fit is profiled,
            **_at(fit.line),
        )
        for fit in outcome.fits
    )


def is_length_known(outcome: Outcome) -> bool:
    """Return whether every loop that takes time was seen, and has a known length."""
    rehearsal = outcome.rehearsal
    if outcome.forecast.unknown or _has_endless_loop(outcome):
        return False
    if rehearsal.ending is None or rehearsal.ending.reason == "enough":
        return True
    return not (rehearsal.was_inside_training or rehearsal.outlook.may_train_again)


def what_was_not_seen(outcome: Outcome) -> Iterator[str]:
    rehearsal, forecast = outcome.rehearsal, outcome.forecast
    if rehearsal.ending and rehearsal.ending.reason != "enough":
        yield describe_ending(rehearsal.ending, has_meddled=rehearsal.has_meddled)
    for line, trains in dict.fromkeys((loop.line, loop.trains) for loop in forecast.unknown):
        effect = "The shares are those inside it." if trains else "It is counted only as far as it ran."
        yield f"The length of the loop at {_named(line)} is unknown, and so is that of the run. {effect}"
    for loop, site in dict.fromkeys((loop.line, site) for loop, site in forecast.unreached):
        what = (
            f"The block at {_named(Line(*site[:2]))}" if isinstance(site, tuple) and len(site) == 4 else "A rare step"
        )
        yield f"{what} in the loop at {_named(loop)} was not reached, and is not in the account."
    if untaken := _untaken_branches(outcome):
        names = ", ".join(map(_named, untaken))
        yield f"The `if` at {names} may come true later in the run. What it then does is not in the account."
    for fit in filter(outcome.steady.grows_slower, outcome.fits):
        yield (
            f"The rounds of the loop at {_named(fit.line)} grew steadily slower, as when each works on all that was "
            "gathered so far. So the run's length is unknown, and the shares are those of its start."
        )
    yield from dict.fromkeys(_repetitions(outcome))
    if outcome.rehearsal.sources.line_that_calls("EarlyStopping") and forecast.steps:
        yield "The forecast is for all epochs. Early stopping may end the run sooner."


def describe_ending(ending: Ending, *, has_meddled: bool) -> str:
    line = _named(ending.line)
    rest = "What follows was not reached."
    if ending.reason == "failed" and ending.error:
        line = _named(failing_line(ending.error) or ending.line)
        cause = ending.detail or "The loops that were cut short may be the cause." * has_meddled
        return " ".join(
            filter(None, [f"The script failed at {line}: {summary(ending.error).rstrip('.')}.", cause, rest])
        )
    return {
        "network": f"The run was ended at {line}. {ending.detail}. {rest}",
        "cleans-up": f"The script was followed to the end of the training at {line}, since it then cleans up. {rest}",
        "repeats": f"{line} starts the same training again and again. Two were rehearsed, and their number is unknown.",
        "uncuttable": f"A library or a generator runs the loop at {line}, and dsource cannot cut it short. {rest}",
        "joins": f"At {line} the script waits for a thread, which may be waiting for the loop that was cut. {rest}",
        "slow": f"The script was stopped at {line}, where it was busy for long outside its training. {rest}",
    }.get(ending.reason, rest)


def _untaken_branches(outcome: Outcome) -> list[Line]:
    loops = [loop for loop in all_loops(outcome.rehearsal.timeline.top) if loop.trains]
    taken = {site for loop in loops for site, is_taken in loop.branches.items() if is_taken}
    cut = (loop for loop in loops if any(each.is_cut for each in (loop, *loop.ancestors())))
    return sorted({Line(*site[:2]) for loop in cut for site in loop.branches if site not in taken})


def _repetitions(outcome: Outcome) -> Iterator[str]:
    """Name the folds and trials: the loops that were cut and hold whole trainings, each with its own epochs."""
    for loop in all_loops(outcome.rehearsal.timeline.top):
        inner = [each for round in loop.rounds[:1] for each in loops_in(round) if each.trains and not each.steps]
        if loop.is_cut and inner and loop not in outcome.forecast.unknown and len(loop.rounds) > 1:
            length = outcome.forecaster.length_of(loop)
            yield (
                f"The loop at {_named(loop.line)} repeats a training {length:,.0f} times. The first "
                f"{len(loop.rounds)} were rehearsed, and the others are taken to be like them."
            )


def _row_of(entry: Entry, *, is_by_fit: bool) -> Hashable:
    place = entry.place
    if place.part == "callback":
        return place.part, place.name
    if place.part == "loop" or (place.part == "validation" and is_by_fit):
        return place.part, place.line
    if place.part in ("input", "step") and is_by_fit:
        return place.part, entry.fit
    return place.part


def _has_endless_loop(outcome: Outcome) -> bool:
    is_growing = any(map(outcome.steady.grows_slower, outcome.fits))
    return is_growing or any(loop.trains for loop in outcome.forecast.unknown)


def _at(line: Line | None) -> dict[str, Any]:
    file, number = line or (None, None)
    return {"file": file, "line": number, "source": source_line(file, number)}


def _named(line: Line | None) -> str:
    return place_name(Path(line.file).name, line.number) if line else "a library's line"
