"""Advising `dsource prepare`, where each epoch decodes more than a cache in memory could hold."""

import dataclasses
from collections.abc import Sequence

from dsource.explain import summary
from dsource.inputs import Inputs
from dsource.profiling.measure.waste import Training
from dsource.profiling.results import Profile
from dsource.store.forecast import forecast_of


def with_store_advice(profile: Profile, inputs: Inputs, target: Sequence[str], training: Training) -> Profile:
    """Return the profile with a store as the first fix for its input, if a sample of one was read much faster."""
    choke = profile.choke
    is_read_once = training.line is not None and training.epochs == 1
    if profile.verdict not in ("input-bound", "input-only") or is_read_once:
        return profile
    if choke is None or choke.stage_id is None:  # The copy to the device is no stage.
        return profile
    try:
        forecast = forecast_of(inputs, profile.step_ms.input / 1000)
    except Exception as error:  # The times stand without it.
        note = f"The gain of `dsource prepare` could not be measured. {summary(error)}"
        return dataclasses.replace(profile, notes=(*profile.notes, note))
    if forecast is None:
        return profile
    fix = forecast.advice(target)
    others = [idea for idea in choke.advice if ".cache()" not in idea]
    waste = [dataclasses.replace(each, fix=fix) if each.kind == "input" else each for each in profile.waste]
    return dataclasses.replace(profile, choke=dataclasses.replace(choke, advice=(fix, *others[:2])), waste=tuple(waste))
