"""Picking each training out of the record: its main loop, the loops around it, and its data."""

import collections
import contextlib
import functools
import itertools
import time
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from typing import Any

from dsource import elements
from dsource.inputs import Source, as_source, read_fit_arguments
from dsource.pipeline.python.batches import PyDatasetBatches, RegeneratedBatches
from dsource.profiling.rehearsal.iterables import Origin, Rank
from dsource.profiling.rehearsal.parts import Kind, Parts
from dsource.profiling.rehearsal.record import KerasFit, Loop, Round, all_loops, loops_in
from dsource.profiling.rehearsal.taps import Tap, replayed
from dsource.usercode import Line

# A generator that adds less than this to a loader's batch only passes it on, so the loader's stages are what matters.
_PASSING_SECONDS = 0.003


@dataclass(eq=False)
class Fit:
    """One training: a call of a trainer, or a loop of the user's, however often the script repeats it.

    Attributes:
        passes: Those of its main loop, which takes one batch in each round.
        loops: All that belong to it: those, the ones around them, and the ones that take its steps inside them.
    """

    passes: list[Loop]
    loops: list[Loop] = field(default_factory=list)

    @property
    def line(self) -> Line | None:
        return self.passes[0].line

    @property
    def keras_fit(self) -> KerasFit | None:
        """That of the last pass, whose data is the likeliest to be there still."""
        return self.passes[-1].keras_fit

    @property
    def is_keras(self) -> bool:
        """Whether Keras' own loop takes its steps."""
        return self.passes[0].runner == "trainer"

    @property
    def epochs(self) -> Loop | None:
        """The loop in which its passes repeat."""
        return self.passes[0].parent


def find_fits(top: list[Round]) -> list[Fit]:
    """Return the trainings in the order that they began."""
    by_key: dict[Hashable, Fit] = {}
    for round in top:
        for loop in loops_in(round):
            for main in _main_loops(loop):
                fit = by_key.setdefault(main.key, Fit([]))
                fit.passes.append(main)
                fit.loops += [main, *(each for each in all_loops(main.rounds) if each.trains)]
    taken = {loop for fit in by_key.values() for loop in fit.loops}
    for fit in by_key.values():
        around = dict.fromkeys(outer for main in fit.passes for outer in main.ancestors())
        fit.loops += [outer for outer in around if outer not in taken]
        taken.update(around)
    return list(by_key.values())


def _main_loops(loop: Loop) -> list[Loop]:
    """Return the innermost loops that read a training's data, or else the outermost that take steps."""
    if not loop.trains:
        return []
    inner = [main for round in loop.rounds for each in loops_in(round) for main in _main_loops(each)]
    best_inner = max(map(_rank_of, inner), default=0)
    if not inner or _rank_of(loop) > best_inner or (loop.steps and not best_inner):
        return [loop]
    return inner


def _rank_of(loop: Loop) -> int:
    if loop.runner == "trainer" and loop.keras_fit:
        return Rank.LOADER
    return max((tap.origin.rank for tap in loop.taps if tap.origin), default=0)


@dataclass(frozen=True)
class FitData:
    """What a fit reads, and what its script says of that. The options are those of Keras' `fit`."""

    source: Source
    batch_size: int | None
    options: dict[str, Any]
    notes: tuple[str, ...] = ()


def data_of(fit: Fit, top: list[Round], parts: Parts, epochs: float | None, *, is_for_timing: bool) -> FitData | None:
    """Return its data, with its validation data as the eval mode. None if it reads no loader."""
    notes: list[str] = []
    loader_of = functools.partial(_loader_of, parts=parts, notes=notes, is_for_timing=is_for_timing)
    train = loader_of(fit.passes[-1]) or loader_of(fit.passes[0])
    if train is None and fit.keras_fit:
        return FitData(*read_fit_arguments(fit.keras_fit.arguments))
    if train is None:
        return None
    held_out = (_loader_of(loop, parts, []) for loop in _evaluations(fit, top))
    loaders = [loader for loader in held_out if loader is not None and loader is not train]
    # A script may also evaluate on its training set, through another loader.
    own = getattr(train, "dataset", train)
    validation = min(loaders, key=lambda loader: getattr(loader, "dataset", None) is own, default=None)
    source = as_source(train, validation_data=validation)
    return FitData(source, None, {"epochs": max(1, round(epochs or 1))}, tuple(notes))


def _evaluations(fit: Fit, top: list[Round]) -> Iterator[Loop]:
    """Yield the loops that evaluate inside the fit, and then those that follow it."""
    outermost = [fit.passes[0], *fit.passes[0].ancestors()][-1]
    later = itertools.dropwhile(lambda loop: loop is not outermost, all_loops(top))
    for loop in later:
        if loop.trains and loop.parent is None and loop is not outermost:
            return
        if loop.is_evaluation:
            yield loop


def _loader_of(loop: Loop, parts: Parts, notes: list[str], *, is_for_timing: bool = False) -> Any:
    taps = [tap for tap in loop.taps if tap.origin]
    if not taps:
        return None
    best = max(tap.origins[0].rank for tap in taps)
    # An iterator that was opened anew has a tap for each time.
    latest = {_identity(tap.origins[0]): tap for tap in taps if tap.origins[0].rank == best}
    # Batches that are replayed from memory would make a slow iterator look quick.
    replays = not (is_for_timing and loop.is_cut)
    origins = [(origin, tap) for tap in latest.values() for origin in tap.origins if origin.rank == best]
    candidates = [_readable(origin, tap, loop, parts, replays=replays) for origin, tap in origins]
    if len(candidates) == 1:
        return candidates[0]
    notes.append("The loop reads several loaders. The stages are those of the one with the slowest first batch.")
    return max(candidates, key=_first_batch_seconds)


def _readable(origin: Origin, tap: Tap, loop: Loop, parts: Parts, *, replays: bool) -> Any:
    """Return the data in a form that can be read again from its start, as the loop read it."""
    data = origin.data
    if len({id(loader) for loader in tap.opened}) == 1 and origin.rank < Rank.LOADER and _only_passes_on(loop, parts):
        data = tap.opened[0]
    elif replays and tap.is_one_shot and origin is tap.origins[0]:
        return replayed(tap)
    if isinstance(data, functools.partial):
        return RegeneratedBatches(data, first=data())
    if isinstance(data, tuple):
        return list(data)
    if elements.is_py_dataset(data) and isinstance(data, Iterator):  # A flow of ImageDataGenerator.
        return PyDatasetBatches(data, shuffle=False)
    if elements.is_py_dataset(data):  # Only `fit` uses its workers and shuffles it.
        return RegeneratedBatches(data.__iter__)
    return data


def _only_passes_on(loop: Loop, parts: Parts) -> bool:
    samples = [sample for round in loop.rounds for sample in round.fetch.samples]
    seconds: collections.Counter[bool] = collections.Counter()
    for sample in samples:
        seconds[parts.shows(sample, Kind.DATA)] += sample.seconds  # type: ignore[assignment]
    own_share = seconds[False] / (seconds.total() or 1)
    return own_share * sum(round.fetch.seconds for round in loop.rounds) / len(loop.rounds) < _PASSING_SECONDS


def _identity(origin: Origin) -> int:
    data = origin.data
    return id(data.func.__code__ if isinstance(data, functools.partial) else data)


def _first_batch_seconds(data: Any) -> float:
    if isinstance(data, Iterator):  # Reading it would use it up.
        return 0.0
    start = time.perf_counter()
    with contextlib.suppress(Exception):
        next(iter(data))
    return time.perf_counter() - start
