"""Randomness that is the same in every epoch, or in every worker."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from dsource.pipeline.lengths import finite_length, store_after
from dsource.pipeline.randomness import BakedDraws, Order, order_of
from dsource.pipeline.stage import Stage
from dsource.profiling.audit.epoch import Epoch
from dsource.profiling.audit.evidence import Evidence, ModeData
from dsource.profiling.audit.labels import class_values
from dsource.profiling.audit.lines import line_like, runs_users_code
from dsource.profiling.audit.pipeline import Pipeline, located, named
from dsource.profiling.audit.registry import APPLIED, CannotTell, Fault, Outcomes, Suspicion, check, graph_check, out_of
from dsource.profiling.audit.shared_noise import shared_noise
from dsource.profiling.audit.workers import shared_draws
from dsource.profiling.reports.record import Picture

_AFTER_THE_CACHE = "Cache what is the same in every epoch, and augment after the cache: `ds.cache().map(augment)`."
_FRESH_SEEDS = (
    "Shuffle before this map, use Keras' random layers, or give stateless ops seeds from "
    "`tf.data.Dataset.random(seed, rerandomize_each_iteration=True)`."
)
_OWN_STATE = (
    "Seed once, and not in each epoch. In a DataLoader's workers, draw from `torch`, or seed your generator from "
    "`torch.initial_seed()` in `worker_init_fn`. Elsewhere, make a new `np.random.default_rng()` for each batch."
)
_SEEDS = (r"(RandomState|default_rng|Random|seed)\([^)]", r"(RandomState|default_rng|Random|Generator)\(", r"random\.")


@graph_check("frozen-augmentation")
def in_graph(pipeline: Pipeline, mode: str) -> Iterator[Fault]:
    if mode == "train":
        yield from _frozen(pipeline)
        yield from (_baked(stage, draws) for stage, draws in pipeline.baked.items() if draws.differ)


@check("frozen-augmentation", follows_from=("source-mutated",))
def frozen_augmentation(evidence: Evidence) -> Outcomes:
    pipeline, root = evidence.train.pipeline, evidence.train.root
    trial = evidence.training.watched.trial_of(evidence.train.by_index)
    if trial and trial.changed:
        yield CannotTell("reading changes the examples, which looks like a random draw")
        return
    if not pipeline.shows_stages:
        for outcome in _in_python(evidence.train):
            stirs = evidence.loop_stirs_the_data
            yield CannotTell(stirs) if stirs and isinstance(outcome, Suspicion) else outcome
        return
    if pipeline.varying or pipeline.baked or any(map(pipeline.augments_from_seed, root.data_stages("map"))):
        yield APPLIED
    held_out = evidence.eval.pipeline if evidence.eval else None
    faults = list(_frozen(pipeline))
    for stage, draws in pipeline.baked.items():
        if draws.differ or not pipeline.is_fixed_transform(stage, held_out):
            faults.append(_baked(stage, draws))
    yield from faults
    if evidence.train.unread or evidence.train.endless:
        return
    yield from _cached_generators(pipeline)
    blamed = {fault.stage for fault in faults}
    for stage in root.data_stages("map"):
        restarts = stage in pipeline.varying and stage.effects.restarts_draws and not store_after(root, stage)
        is_seeded = pipeline.augments_from_seed(stage) and not pipeline.is_fixed_transform(stage, held_out)
        if stage not in blamed and (is_seeded or (restarts and order_of(root, stage) is Order.UNKNOWN)):
            yield from _repeats_itself(pipeline, stage)
    if any(stage.effects.runs_python for stage in root.walk(inner=True)):
        yield from _same_noise(evidence.train)


def _in_python(data: ModeData) -> Outcomes:
    shared = shared_draws(data)
    if shared and shared.workers and not shared.is_observed and line_like(data, "getpid|current_process"):
        shared = replace(shared, workers=False)  # Real processes would tell themselves apart.
    if shared and (shared.workers or shared.epochs):
        who = {(True, True): "every worker of every epoch", (True, False): "every worker", (False, True): "every epoch"}
        # A training loop may reseed the global generators between epochs, and these epochs are read without it.
        kind = Fault if shared.workers and shared.is_observed else Suspicion
        yield kind(
            f"The examples are random, but {who[shared.workers, shared.epochs]} starts from the same random state, "
            "and so repeats the same draws.",
            _OWN_STATE,
            data.root.trunk()[0],
            line=line_like(data, *_SEEDS),
        )
        return
    suspicions = list(_same_noise(data))
    yield from suspicions
    is_fresh = len(data.epochs) > 1 and data.epochs[1].count_absent_from(data.first) > 0
    if shared or is_fresh:
        yield APPLIED
    elif not suspicions and runs_users_code(data):
        yield CannotTell("the data is made in Python, where frozen augmentation can look like no augmentation")


def _same_noise(data: ModeData) -> Iterator[Fault]:
    noise = shared_noise(data)
    if noise:
        yield Suspicion(
            f"Different pictures at the same place {noise.between} have the same noise: their grain correlates "
            f"{noise.correlation:.2f}. The draws start from the same random state.",
            _OWN_STATE,
            data.root.trunk()[0],
            line=line_like(data, *_SEEDS),
            picture=Picture(caption=f"Pictures at the same place {noise.between}, then their grain.", png=noise.png),
        )


def _frozen(pipeline: Pipeline) -> Iterator[Fault]:
    for stage, variation in pipeline.varying.items():
        tried = f" ({variation})" if variation else ""
        if store := store_after(pipeline.root, stage):
            results = f"{finite_length(store):,} results" if finite_length(store) else "results"
            yield Fault(
                f"{named(stage)} is random{tried}, but the {located(store)} stores its first {results} and "
                "replays them in every epoch.",
                _AFTER_THE_CACHE,
                stage,
            )
        elif stage.effects.restarts_draws and _meets_the_same_draws(pipeline.root, stage):
            yield Fault(
                f"{named(stage)} is random{tried}, but a seed (its own, or that of tf.random.set_seed or "
                "keras.utils.set_random_seed) restarts its draws in every epoch. Its input comes in a fixed order, so "
                "each example gets the same draw every time.",
                _FRESH_SEEDS,
                stage,
            )


def _meets_the_same_draws(root: Stage, stage: Stage) -> bool:
    """Under `repeat` the draws go on from pass to pass."""
    return stage in root.walk() and not any(root.data_stages("repeat")) and order_of(root, stage) is Order.FIXED


def _baked(stage: Stage, draws: BakedDraws) -> Fault:
    seen = f" Tracing it {draws.traces} times gave different graphs." if draws.differ else ""
    return Fault(
        f"{named(stage)} draws from NumPy or `random` once, when it is traced, so all examples in all epochs get "
        f"that 1 draw.{seen}",
        "Draw with `tf.random` ops or Keras' random layers, or wrap the NumPy code in `tf.numpy_function`. "
        "Make a table that is meant to be constant outside the function.",
        stage,
    )


def _read_twice(pipeline: Pipeline, stage: Stage) -> tuple[Epoch, Epoch] | None:
    first = pipeline.read_at(stage)
    second = first and pipeline.read_at(stage, first.count_to_match)
    if first and second and second.count:
        return first, second
    return None


def _repeats_itself(pipeline: Pipeline, stage: Stage) -> Iterator[Fault]:
    epochs = _read_twice(pipeline, stage)
    if epochs is None:
        return
    first, second = epochs
    if not second.count_absent_from(first) and not _changes_nothing(stage, pipeline, first):
        yield Fault(
            f"{named(stage)} is random, but gets the same seeds in every epoch: all {second.count:,} results of a "
            "second epoch had come in the first.",
            _FRESH_SEEDS,
            stage,
        )
    elif store := store_after(pipeline.root, stage):
        yield Fault(
            f"{named(stage)} gets new seeds in each epoch, but the {located(store)} replays its first results.",
            _AFTER_THE_CACHE,
            stage,
        )


def _changes_nothing(stage: Stage, pipeline: Pipeline, output: Epoch) -> bool:
    """Return whether the map returns its input, as augmentation that is switched off does."""
    before = pipeline.read_at(stage.inputs[0], output.count)
    return before is not None and not output.count_absent_from(before)


def _cached_generators(pipeline: Pipeline) -> Iterator[Fault]:
    """A generator that gives the same labels with other features each time is augmenting."""
    for stage in pipeline.root.data_stages("flat_map"):
        store = store_after(pipeline.root, stage)
        if not (store and stage.inner and stage.inner.kind == "generator"):
            continue
        epochs = _read_twice(pipeline, stage)
        if epochs is None or not _same_labels(*epochs):
            continue
        first, second = epochs
        changed = second.count_absent_from(first)
        if changed > 0.05 * second.count:
            yield Fault(
                f"{named(stage)} is random ({out_of(changed, second.count)} examples differed in a second "
                f"pass), but the {located(store)} replays its first pass in every epoch.",
                "Remove the cache, or move the augmentation out of the generator into a map after the cache.",
                stage,
            )


def _same_labels(first: Epoch, second: Epoch) -> bool:
    def labels(epoch: Epoch) -> Iterator[np.ndarray]:
        for column in epoch.of_role("labels"):
            values = class_values(column)
            if values is None:
                values = column["low"]
            if first.complete:
                values = np.sort(values)
            yield values

    return bool(first.of_role("labels")) and all(map(np.array_equal, labels(first), labels(second)))
