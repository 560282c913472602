"""The profile of a whole script: the rehearsal's account, corrected by a close look at its costliest training."""

import collections
import dataclasses
from collections.abc import Callable

from dsource.errors import DsourceError
from dsource.explain import summary
from dsource.inputs import Inputs, open_inputs
from dsource.pipeline.kinds import Holds
from dsource.profiling.measure.profiler import Settings, run_profile
from dsource.profiling.measure.waste import LISTED_FROM, Training, input_remedy, waste_at
from dsource.profiling.rehearsal.account import account_of, fit_shares, is_length_known, what_was_not_seen
from dsource.profiling.rehearsal.fits import Fit
from dsource.profiling.rehearsal.forecast import Entry, Forecast
from dsource.profiling.rehearsal.loop_profile import RehearsedLoop
from dsource.profiling.rehearsal.outcome import Outcome
from dsource.profiling.rehearsal.parts import Place
from dsource.profiling.rehearsal.run_waste import making_between_epochs, wastes_beside_input, with_line_of_switch
from dsource.profiling.reports.profile import Waste
from dsource.profiling.results import Profile
from dsource.units import format_ms
from dsource.usercode import Line

# The rehearsal has had its share of the duration.
_CLOSE_LOOK = 0.7
_MOST_FITS = 3
_DOUBT_FACTOR, _DOUBT_MS = 1.5, 3.0


def profile_run(
    outcome: Outcome, settings: Settings, timeout: float, run: Callable[..., Profile] = run_profile
) -> Profile:
    """Return the report on a rehearsed script. `run` takes the arguments of `run_profile`."""
    forecast, main = outcome.forecast, outcome.costliest
    settings = dataclasses.replace(settings, duration=_CLOSE_LOOK * settings.duration)
    others = [fit for fit in outcome.fits if fit is not main and outcome.is_timed(fit)]
    starved = [fit for fit in others if forecast.seconds(fit, "input") >= LISTED_FROM * _training_seconds(forecast)]
    profiles = {}
    for fit in [main, *starved][:_MOST_FITS]:
        profiles[fit] = _look_at(outcome, fit, settings, timeout, run)
        settings = dataclasses.replace(settings, trace=None)
    profile = profiles[main]
    notes = (*what_was_not_seen(outcome), *profile.notes)
    if not outcome.is_timed(main):
        return dataclasses.replace(profile, notes=notes)
    wastes = [waste for fit in profiles for waste in _wastes_of_fit(outcome, fit, profiles[fit])]
    wastes += wastes_beside_input(outcome, _training_seconds(forecast), known={waste.kind for waste in wastes})
    listed = sorted((waste for waste in wastes if waste.share >= LISTED_FROM), key=lambda waste: -waste.share)
    return dataclasses.replace(
        profile,
        run_seconds=forecast.seconds() if is_length_known(outcome) else None,
        account=account_of(outcome, {fit: _input_line(profiles[fit]) for fit in profiles}),
        fits=fit_shares(outcome, main),
        waste=tuple(listed),
        notes=notes,
    )


def _look_at(outcome: Outcome, fit: Fit, settings: Settings, timeout: float, run: Callable[..., Profile]) -> Profile:
    """Profile one training by itself, and correct the forecast by what that shows."""
    data = outcome.data_of(fit) if fit.is_keras or fit.keras_fit is None else None
    loop = RehearsedLoop(outcome, fit) if outcome.is_timed(fit) else None
    if data is None and loop is None:
        raise DsourceError(f"The script was stopped too soon to time its steps. {' '.join(what_was_not_seen(outcome))}")
    if data is None:
        assert loop
        return loop.profile_without_loader(settings)
    make_model: Callable[[Inputs], object] | None = None
    # Timing the model again would take steps that the other ranks do not take.
    if fit.is_keras and fit.keras_fit and not outcome.rehearsal.plan.has_ranks:
        model = fit.keras_fit.model
        settings = dataclasses.replace(settings, training=Training.of_fit(data.options, fit.line))
        make_model = lambda _: model  # noqa: E731
    elif loop:
        settings = dataclasses.replace(settings, loop=loop, training=loop.training)
    try:
        with open_inputs(data.source, batched=True, timeout=timeout) as inputs:
            profile = run(inputs, make_model, settings)
            has_cache = any(stage.traits.holds is Holds.STORE for stage in inputs.root.walk())
    except Exception as error:
        if loop is None:
            raise
        profile = loop.profile_without_loader(settings)
        note = f"The loader could not be read again after the script, so its stages are not shown. {summary(error)}"
        return dataclasses.replace(profile, notes=(note,))
    if loop and not make_model and loop.has_unseen_step:
        return dataclasses.replace(profile, verdict="inconclusive", choke=None, waste=())
    if make_model and loop and not has_cache:
        profile = _with_doubt(outcome, fit, profile)
    if loop and loop.wait_for_ranks:
        _move_to_step(outcome.forecast, fit, loop.wait_for_ranks * outcome.forecast.steps[fit])
    if loop:
        _correct(outcome, fit, profile, has_cache=has_cache)
    if loop and not fit.is_keras and loop.makes_batches_itself:
        waste = tuple(each for each in profile.waste if each.kind != "input")
        profile = loop.with_own_choke(dataclasses.replace(profile, waste=waste))
    return dataclasses.replace(profile, notes=(*data.notes, *profile.notes))


def _with_doubt(outcome: Outcome, fit: Fit, profile: Profile) -> Profile:
    """Say so if the same steps took very different times in the script and afterwards."""
    steps, again = outcome.forecast.steps[fit], profile.step_ms.real
    rehearsed = 1000 * outcome.forecast.seconds(fit, "input", "step") / max(1.0, steps)
    is_explained = any(waste.kind in ("recompile", "epoch-start") for waste in profile.waste)
    if again is None or is_explained:
        return profile
    # A pipeline also gets ahead while the callbacks run.
    with_callbacks = rehearsed + 1000 * outcome.forecast.seconds(fit, "callback") / max(1.0, steps)
    if rehearsed < _DOUBT_FACTOR * again + _DOUBT_MS and again < _DOUBT_FACTOR * with_callbacks + _DOUBT_MS:
        return profile
    note = (
        f"The forecast is uncertain: a step took {format_ms(rehearsed)} in the script, and {format_ms(again)} when it "
        "was timed again. Run again on a quiet machine."
    )
    return dataclasses.replace(profile, notes=(note, *profile.notes))


def _correct(outcome: Outcome, fit: Fit, profile: Profile, *, has_cache: bool) -> None:
    """Enter what a rehearsal cannot see by itself: a cache's later epochs, rare shapes, and competing for cores."""
    forecast = outcome.forecast
    steps, times = forecast.steps[fit], profile.step_ms
    if times.real is None or times.dummy is None:
        return
    real, dummy = times.real / 1000, times.dummy / 1000
    recompiling = sum(waste.share for waste in profile.waste if waste.kind == "recompile")
    epochs = outcome.epochs_of(fit) or 1
    if recompiling:
        _set(forecast, fit, "step", steps * dummy)
        _set(forecast, fit, "compile", steps * real * recompiling / max(1e-6, 1 - recompiling))
    elif has_cache and fit.passes[0].is_cut and epochs > 1:
        cold_input, cold_step = forecast.seconds(fit, "input"), forecast.seconds(fit, "step")
        warm_step = min(cold_step, steps * dummy)
        warm_input = min(cold_input + cold_step - warm_step, steps * max(0.0, real - dummy))
        _set(forecast, fit, "input", (cold_input + cold_step - warm_step + (epochs - 1) * warm_input) / epochs)
        _set(forecast, fit, "step", warm_step)
    elif profile.verdict == "input-bound":
        # Where the batches are fetched inside compiled code, no sample shows the wait either.
        lost = (profile.stall_fraction or 0.0) * forecast.seconds(fit, "input", "step")
        _move_to_step(forecast, fit, min(0.0, forecast.seconds(fit, "input") - lost))


def _move_to_step(forecast: Forecast, fit: Fit, seconds: float) -> None:
    """Count these seconds of the input as the step's. Negative ones go the other way."""
    waiting, stepping = forecast.seconds(fit, "input"), forecast.seconds(fit, "step")
    seconds = min(seconds, waiting)
    _set(forecast, fit, "input", waiting - seconds)
    _set(forecast, fit, "step", stepping + seconds)


def _set(forecast: Forecast, fit: Fit, part: str, seconds: float) -> None:
    before = forecast.seconds(fit, part)
    if not before:
        forecast.costs[Entry(Place(part, fit.line), fit)] = seconds  # type: ignore[arg-type]
        return
    for entry in forecast.costs:
        if entry.fit is fit and entry.place.part == part:
            forecast.costs[entry] *= seconds / before


def _wastes_of_fit(outcome: Outcome, fit: Fit, profile: Profile) -> list[Waste]:
    """Return the wastes that the close look has found, as shares of all the training."""
    forecast, in_all = outcome.forecast, _training_seconds(outcome.forecast)
    kinds = collections.Counter(waste.kind for waste in profile.waste)
    # The close look leaves out the first compiling, unless that is the waste.
    covered = forecast.seconds(fit, "input", "step", *["compile"] * kinds["recompile"])
    covered -= sum(making_between_epochs(outcome, fit).values())
    wastes = [dataclasses.replace(waste, share=waste.share * covered / in_all) for waste in profile.waste]
    if profile.verdict == "input-bound" and profile.choke and profile.choke.stage == "loop" and not kinds["input"]:
        share = forecast.seconds(fit, "input") / in_all
        wastes.append(waste_at("input", share, input_remedy(profile.choke), fit.line))
    return [with_line_of_switch(outcome, fit, waste) for waste in wastes]


def _training_seconds(forecast: Forecast) -> float:
    return forecast.seconds() - forecast.seconds(None, "start-up")


def _input_line(profile: Profile) -> Line | None:
    if profile.choke is None:
        return None
    waste = next((waste for waste in profile.waste if waste.kind == "input"), None)
    if waste and waste.file and waste.line:
        return Line(waste.file, waste.line)
    return input_remedy(profile.choke).line
