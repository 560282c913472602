"""Optuna's `Study.optimize`, whose trials are the rounds of a loop."""

from collections.abc import Callable
from typing import Any

from dsource.patches import Patches
from dsource.profiling.rehearsal.rehearsal import Rehearsal


def watch(patches: Patches, rehearsal: Rehearsal) -> None:
    def optimize(
        original: Any, /, func: Callable[[object], object], n_trials: int | None = None, *args: object, **kwargs: object
    ) -> object:
        def run_trial(trial: object) -> object:
            rehearsal.begin_round(loop)
            value = func(trial)
            if rehearsal.is_watching() and not rehearsal.wants_more(loop):
                rehearsal.cut(loop)
                original.__self__.stop()
            return value

        if not rehearsal.is_watching() or kwargs.get("n_jobs", 1) != 1:
            return original(func, n_trials, *args, **kwargs)
        loop = rehearsal.open_loop("Optuna's trials", "trainer", n_trials)
        result = original(run_trial, n_trials, *args, **kwargs)
        rehearsal.close_loop(loop)
        return result

    patches.wrap("optuna.study.study:Study.optimize", optimize)
