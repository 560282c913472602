"""The wastes that only a whole run shows: validation, callbacks, other lines of the loop, and slow modes."""

import collections
import dataclasses
import re
from collections.abc import Collection, Hashable, Iterator

from dsource.explain import source_line
from dsource.profiling.measure.slow_modes import SWITCHES, Switch, switches_of
from dsource.profiling.measure.waste import waste_at
from dsource.profiling.probes.base import Remedy
from dsource.profiling.rehearsal.account import hottest_line
from dsource.profiling.rehearsal.fits import Fit
from dsource.profiling.rehearsal.forecast import Entry
from dsource.profiling.rehearsal.outcome import Outcome
from dsource.profiling.rehearsal.parts import Kind, Setting
from dsource.profiling.reports.profile import Waste
from dsource.usercode import Line

# A fifth of the data, evaluated after every epoch, is usual and can take nearly this much.
_VALIDATION_LISTED_FROM = 0.2
# An eager step gains little from a compiler if most of its time is inside large operations.
_LEAST_PYTHON_SHARE = 0.3
# The first pattern that is found in the line, or in the name of what it calls, gives the fix.
_CURES = {
    r"gc\.collect": "A full garbage collection walks every object. Leave it out: tensors are freed without it.",
    r"empty_cache|clear_session|clear_caches": "This throws away what the next step must then get again. Leave it out.",
    r"keras\.Model\.(predict|fit|evaluate)": (
        "Each call of predict, fit or evaluate sets up a whole epoch. For one batch, call predict_on_batch, "
        "train_on_batch or test_on_batch."
    ),
    r"ModelCheckpoint": "Save less often, as once an epoch or every few minutes. A number there counts batches.",
    r"(?i)checkpoint|\bsave|\.dump": "Save less often, as once an epoch, or save only the weights.",
    r"(?i)histogram|TensorBoard": "Log less often. Histograms and images of all the weights cost the most.",
    r"matplotlib|plt\.": "Draw less often, or keep the numbers and draw them after the training.",
    r"deepcopy": "Copy less often, or only the weights, into arrays that are made once.",
    r"concat|vstack|np\.append|\.loc\[": "This copies all that was gathered. Append to a list, and join it once.",
    r"sklearn": "Gather the predictions, and compute this metric once an epoch.",
    r"tqdm|Progbar|ProgressBar|print\(": "Print less often. With Keras, pass verbose=2.",
}
_LESS_OFTEN = {
    "Keras' epochs": "Pass validation_freq to fit, or validate on fewer batches. validation_steps counts batches.",
    "Lightning's epochs": "Raise val_check_interval or check_val_every_n_epoch, or set limit_val_batches.",
    "Trainer's epochs": "Raise eval_steps, or pass a smaller eval_dataset or a larger per_device_eval_batch_size.",
}
_COMPILERS = {"TensorFlow": "@tf.function", "JAX": "@jax.jit"}


def wastes_beside_input(outcome: Outcome, in_all: float, known: Collection[str]) -> Iterator[Waste]:
    """Yield them as shares of `in_all` seconds. The `known` kinds have been measured another way."""
    groups: dict[Hashable, dict[Entry, float]] = collections.defaultdict(dict)
    for entry, seconds in outcome.forecast.costs.items():
        place = entry.place
        if place.part in ("validation", "callback", "loop") and entry.fit:
            key = place.name if place.part == "callback" else place.caller or place.line
            groups[place.part, key][entry] = seconds
    for group in groups.values():
        waste = _waste_of(outcome, group, in_all)
        if waste.kind != "validation" or waste.share >= _VALIDATION_LISTED_FROM:
            yield waste
    for fit in filter(outcome.is_timed, outcome.fits):
        if "slow-mode" not in known:
            yield from _slow_modes(outcome, fit, in_all)
        if "recompile" not in known:
            yield from _recompiling(outcome, fit, in_all)


def with_line_of_switch(outcome: Outcome, fit: Fit, waste: Waste) -> Waste:
    """Return a waste that was measured on a Keras model, at the line that turns its switch on if it has one."""
    if waste.kind != "slow-mode" or fit.keras_fit is None:
        return waste
    switch = next(switch for switch in (*SWITCHES, *switches_of(fit.keras_fit.model)) if switch.fix == waste.fix)
    line = _line_of(outcome, switch)
    if line is None:
        return waste
    return dataclasses.replace(waste, file=line.file, line=line.number, source=source_line(*line))


def _waste_of(outcome: Outcome, group: dict[Entry, float], in_all: float) -> Waste:
    line, seconds = hottest_line(group), sum(group.values())
    place, fit = max((entry for entry in group if entry.place.line == line), key=group.__getitem__)
    assert fit
    words = f"{place.name} {source_line(*line) if line else ''}"
    if place.part == "validation":
        ratio = seconds / max(outcome.forecast.seconds(fit, "step", "input"), 1e-9)
        how = _LESS_OFTEN.get(
            str(fit.epochs and fit.epochs.site), "Evaluate less often, or on a fixed part of the data."
        )
        fix = f"Evaluating takes {ratio:,.1f} times as long as the steps and their input. {how}"
    elif place.part == "callback":
        fix = _cure(words) or f"{place.name} runs between the steps. Do its work less often, or after the training."
    else:
        fix = _cure(words) or "This is neither input nor the model's step. Do it less often, or outside the loop."
    return waste_at(place.part, seconds / in_all, Remedy(line, fix), fit.line)  # type: ignore[arg-type]


def _cure(words: str) -> str | None:
    return next((cure for pattern, cure in _CURES.items() if re.search(pattern, words)), None)


def _slow_modes(outcome: Outcome, fit: Fit, in_all: float) -> Iterator[Waste]:
    rehearsal, forecast = outcome.rehearsal, outcome.forecast
    stepping = [loop for loop in fit.loops if loop.steps]
    saved: dict[Switch, float] = {}
    for loop in [*reversed(stepping), fit.passes[0]]:
        rounds = forecast.steps[fit] if loop in fit.passes else forecast.steps[fit] * outcome.forecaster.length_of(loop)
        saved |= {switch: seconds * rounds for switch, seconds in rehearsal.trials.findings(loop).switches.items()}
    facts = rehearsal.facts[stepping[0].key] if stepping else None
    for switch, seconds in saved.items():
        seconds = min(seconds, forecast.seconds(fit, "step"))
        yield waste_at("slow-mode", seconds / in_all, Remedy(_line_of(outcome, switch), switch.fix), fit.line)
    if facts and facts.eager_library and not any(saved.values()):
        in_python = _share_in_python(outcome, fit)
        fix = (
            f"{facts.eager_library} runs this step operation by operation, and about {in_python:.0%} of its time goes "
            f"to Python between them. Put the step into a function with {_COMPILERS[facts.eager_library]}."
        )
        if in_python >= _LEAST_PYTHON_SHARE:
            share = in_python * forecast.seconds(fit, "step") / in_all
            yield waste_at("slow-mode", share, Remedy(facts.line, fix), fit.line)


def _share_in_python(outcome: Outcome, fit: Fit) -> float:
    """Return the part of the step's time in which no operation was running. A compiler saves at least that."""
    parts, in_step, in_python = outcome.rehearsal.parts, 0.0, 0.0
    for loop in (loop for loop in fit.loops if loop.steps):
        for sample in (sample for round in outcome.forecaster.steady_rounds(loop) for sample in round.body.samples):
            if parts.place_of(sample, Setting(loop)).part == "step":
                in_step += sample.seconds
                is_running = parts.kind_of(sample.codes[-1]) & (Kind.KERNEL | Kind.WAITING)
                in_python += sample.seconds * (not is_running)
    return in_python / in_step if in_step else 0.0


def _recompiling(outcome: Outcome, fit: Fit, in_all: float) -> Iterator[Waste]:
    """Yield the compiling that goes on in the loop's usual rounds."""
    loop = max(fit.passes, key=lambda each: len(outcome.forecaster.steady_rounds(each)))
    costs = outcome.forecaster.costs_of(loop, outcome.forecaster.steady_rounds(loop))
    compiling = {place: seconds for place, seconds in costs.items() if place.part == "compile"}
    if compiling:
        fix = (
            "This is compiled again in most steps. Make the compiled function once, outside the loop, and give it "
            "arrays of a few fixed shapes, not Python numbers that change."
        )
        share = sum(compiling.values()) * outcome.forecast.steps[fit] / in_all
        yield waste_at(
            "recompile", min(share, 1.0), Remedy(max(compiling, key=compiling.__getitem__).line, fix), fit.line
        )


def _line_of(outcome: Outcome, switch: Switch) -> Line | None:
    sources = outcome.rehearsal.sources
    called = (sources.line_that_calls(name) for name in switch.calls)
    return next(filter(None, called), None) or sources.line_that_sets(*switch.keywords)
