"""The wastes that only a whole run shows: validation, callbacks, other lines of the loop, and slow modes."""

import collections
import dataclasses
import re
from collections.abc import Collection, Hashable, Iterator
from typing import Any

from dsource.explain import source_line
from dsource.profiling.measure.slow_modes import SWITCHES, Switch, switches_of
from dsource.profiling.measure.waste import waste_at
from dsource.profiling.probes.base import Remedy
from dsource.profiling.rehearsal.account import hottest_line
from dsource.profiling.rehearsal.eager_steps import saved_by_jit
from dsource.profiling.rehearsal.fits import Fit
from dsource.profiling.rehearsal.forecast import Entry
from dsource.profiling.rehearsal.hooks import holds
from dsource.profiling.rehearsal.outcome import Outcome
from dsource.profiling.reports.profile import Waste
from dsource.usercode import Line

# A fifth of the data, evaluated after every epoch, is usual and can take nearly this much.
_VALIDATION_LISTED_FROM = 0.2
# An eager step gains little from a compiler if most of its time is inside large operations.
_LEAST_OF_A_STEP = 0.3
# A saving and the step are timed at different moments, so noise could make the one the greater.
_MOST_OF_A_STEP = 0.95
_MOSTLY = 0.6
# The first pattern that is found in the line, or in the name of what it calls, gives the fix.
_CURES = {
    r"gc\.collect": "A full garbage collection walks every object. Leave it out: tensors are freed without it.",
    r"matplotlib|plt\.": "Draw less often, or keep the numbers and draw them after the training.",
    r"empty_cache|clear_session|clear_caches": "This throws away what the next step must then get again. Leave it out.",
    r"keras\.Model\.(predict|fit|evaluate)": (
        "Each call of predict, fit or evaluate sets up a whole epoch. For one batch, call predict_on_batch, "
        "train_on_batch or test_on_batch."
    ),
    r"ModelCheckpoint": "Save less often, as once an epoch or every few minutes. A number there counts batches.",
    r"(?i)checkpoint|\bsave|\.dump": "Save less often, as once an epoch, or save only the weights.",
    r"(?i)histogram|TensorBoard": "Log less often. Histograms and images of all the weights cost the most.",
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
_MADE_EACH_EPOCH = (
    "No step runs while this makes an epoch's data. Make it once, before the training, or in a loader that runs ahead "
    "of the step."
)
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
        if making := making_between_epochs(outcome, fit):
            share = sum(making.values()) / in_all
            yield waste_at("epoch-start", share, Remedy(hottest_line(making), _MADE_EACH_EPOCH), fit.line)
        if "slow-mode" not in known:
            yield from _slow_modes(outcome, fit, in_all)
        if "recompile" not in known:
            yield from _recompiling(outcome, fit, in_all)


def making_between_epochs(outcome: Outcome, fit: Fit) -> dict[Entry, float]:
    """Return the seconds in which a loop of the user's makes its data outside the pass that reads it."""
    main: Any = fit.passes[0].site
    if fit.passes[0].runner != "user":
        return {}
    costs = outcome.forecast.costs
    making = (entry for entry in costs if entry.fit is fit and entry.place.part == "input")
    return {entry: costs[entry] for entry in making if entry.place.caller and not holds(main, entry.place.caller)}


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
    loading: collections.Counter[Line | None] = collections.Counter()
    for entry, each in group.items():
        loading[entry.place.loader_line] += each  # type: ignore[assignment]
    [(loader_line, waiting)] = loading.most_common(1)
    if loader_line and loader_line != line and waiting > _MOSTLY * seconds:
        line = loader_line
        fix = (
            f"Evaluating spends {waiting / seconds:.0%} of its time here, on its data. Give that loader workers or "
            "prefetching too, or load its data once."
        )
    elif place.part == "validation":
        ratio = seconds / max(outcome.forecast.seconds(fit, "step", "input"), 1e-9)
        trainer = str(fit.epochs.site) if fit.epochs and line == fit.line else ""
        how = _LESS_OFTEN.get(trainer, "Evaluate less often, in larger batches, or on a fixed part of the data.")
        fix = f"Evaluating takes {ratio:,.1f} times as long as the steps and their input. {how}"
    elif place.part == "callback":
        fix = _cure(words) or f"{place.name} runs between the steps. Do its work less often, or after the training."
    else:
        fix = _cure(words) or "This is neither input nor the model's step. Do it less often, or outside the loop."
    return waste_at(place.part, seconds / in_all, Remedy(line, fix), fit.line)  # type: ignore[arg-type]


def _cure(words: str) -> str | None:
    return next((cure for pattern, cure in _CURES.items() if re.search(pattern, words)), None)


def _slow_modes(outcome: Outcome, fit: Fit, in_all: float) -> Iterator[Waste]:
    """Yield what the trials have found in the innermost of its loops that takes steps."""
    loop = next((loop for loop in reversed(fit.loops) if loop.steps and loop.rounds), None)
    if loop is None:
        return
    facts, found = outcome.rehearsal.facts[loop.key], outcome.rehearsal.trials.findings(loop)
    stepping, rounds = outcome.forecast.seconds(fit, "step"), outcome.forecast.rounds[loop.key]
    for switch, seconds in found.switches.items():
        share = min(seconds * rounds, _MOST_OF_A_STEP * stepping) / in_all
        yield waste_at("slow-mode", share, Remedy(_line_of(outcome, switch), switch.fix), fit.line)
    if facts.eager is None or found.switches:
        return
    saved = 0.0
    if found.computing is not None:
        saved = stepping - found.computing * rounds
    elif facts.eager.jax_call:
        saved = min(saved_by_jit(*facts.eager.jax_call) * rounds, _MOST_OF_A_STEP * stepping)
    if saved > _LEAST_OF_A_STEP * stepping:
        library = facts.eager.eager_library
        fix = (
            f"{library} runs this step operation by operation, and about {saved / stepping:.0%} of its time goes to "
            f"calling them. Put the step into a function with {_COMPILERS[library]}."
        )
        yield waste_at("slow-mode", saved / in_all, Remedy(facts.line, fix), fit.line)


def _recompiling(outcome: Outcome, fit: Fit, in_all: float) -> Iterator[Waste]:
    """Yield the compiling that goes on in the loop's usual rounds."""
    if not outcome.steady.compiles_usually(fit):
        return
    loop = outcome.steady.steadiest(fit.passes)
    costs = outcome.forecaster.costs_of(loop, outcome.steady.of(loop))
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
