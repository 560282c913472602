"""What a finished rehearsal has found: its trainings, the costliest of them, and the forecast."""

import functools

from dsource import keras_compat
from dsource.profiling.rehearsal.fits import Fit, FitData, data_of, find_fits
from dsource.profiling.rehearsal.forecast import Forecast, Forecaster
from dsource.profiling.rehearsal.rehearsal import Rehearsal

_FEWEST_ROUNDS = 3


class Outcome:
    def __init__(self, rehearsal: Rehearsal) -> None:
        self.rehearsal = rehearsal
        self.fits = find_fits(rehearsal.timeline.top)
        self.forecaster = Forecaster(rehearsal.timeline.top, rehearsal.parts, self.fits)
        self.steady = self.forecaster.steady
        for fit in self.fits:
            if fit.keras_fit:
                keras_compat.take_back_jax_state(fit.keras_fit.model)
        self.data_of = functools.cache(self._data_of)

    @functools.cached_property
    def forecast(self) -> Forecast:
        return self.forecaster.forecast()

    @property
    def costliest(self) -> Fit:
        """The training that takes the longest, or else the one at which the script was to stop."""
        if self.rehearsal.plan.stops_at_step_of is not None:
            return self.fits[-1]
        return max(self.fits, key=self.forecast.seconds)

    def number_of(self, fit: Fit) -> int:
        """Return the number by which `Plan.stops_at_step_of` would name it."""
        keys = {loop.key for loop in fit.loops}
        return next(number for number, key in enumerate(self.rehearsal.facts) if key in keys)

    def is_timed(self, fit: Fit) -> bool:
        """Return whether enough of its steps were taken to tell their time."""
        is_whole = not any(loop.is_cut for loop in fit.loops)
        return is_whole or sum(len(loop.rounds) for loop in fit.passes) >= _FEWEST_ROUNDS

    def step_seconds(self, fit: Fit) -> float:
        return self.forecast.seconds(fit, "step") / max(1.0, self.forecast.steps[fit])

    def seconds_beside_step(self, fit: Fit) -> float:
        """Return what every round spends on callbacks and other lines. A loader can work ahead during that too."""
        loop = self.steady.steadiest(fit.passes)
        costs = self.forecaster.costs_of(loop, self.steady.of(loop))
        return sum(seconds for place, seconds in costs.items() if place.part in ("callback", "loop"))

    def epochs_of(self, fit: Fit) -> float | None:
        if fit.epochs is None:
            return 1
        length = self.forecaster.length_of(fit.epochs)
        return None if fit.epochs in self.forecast.unknown else length

    def _data_of(self, fit: Fit) -> FitData | None:
        top, is_for_timing = self.rehearsal.timeline.top, self.rehearsal.plan.seconds > 0
        return data_of(fit, top, self.rehearsal.parts, self.epochs_of(fit), is_for_timing=is_for_timing)
