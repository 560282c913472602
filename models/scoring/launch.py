"""One run of `dsource score`, from flags to files. Keras is imported only once a model is needed."""

import contextlib
import dataclasses
import functools
import itertools
import random
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np

from dsource import DsourceError, Mode, elements, nest
from dsource.inputs import Inputs, Source, open_inputs
from dsource.inputs.sources import declared_spec
from dsource.models.data_sample import SAMPLE_SECONDS, read_sample
from dsource.models.scoring import held_out, reading
from dsource.models.scoring.features import Extractor
from dsource.models.scoring.options import Options
from dsource.models.scoring.reading import Measured, feed_of, read_once
from dsource.models.scoring.table import Result, Row
from dsource.models.training import run_data
from dsource.models.training.checkpoints import data_of_run
from dsource.models.training.settings import DEFAULT_BATCH_SIZE
from dsource.models.training.target import LoadObject, Say, Target
from dsource.nest import Element
from dsource.patches import Patches
from dsource.reading import pulsing, supervised
from dsource.vis.examples import add_example
from dsource.vis.gallery import Gallery
from dsource.vis.panels import to_panel


def run(options: Options, *, load_target: Callable[[], Target], load_object: LoadObject, say: Say) -> Result:
    if options.saved and options.epochs:
        raise DsourceError("--epochs is for training here, but there are checkpoints to score. Leave it out.")
    picture_path = Path(options.picture or Path(options.output).with_suffix(".png"))
    if picture_path == Path(options.output):
        raise DsourceError(f"The scores and the picture would both go to {picture_path}. End --output in .csv.")
    if options.features and options.asks_for_network:
        raise DsourceError(
            "--features is for scoring with no network. Leave out --model, --checkpoints, --epochs and --by."
        )
    gallery = Gallery(options.count, picture_path)
    with _seeded(options.seed):
        extractor = None
        if options.features:  # First, since later writes, as of a download, are held back.
            from dsource.models.scoring.pretrained import extractor_named

            extractor = extractor_named(options.features, load_object)
        target = load_target()
        batch_size = options.batch_size or target.batch_size or DEFAULT_BATCH_SIZE
        source = _checked_for_network(target.source, batch_size, options)
        with open_inputs(source, options.mode, batch_size, timeout=options.timeout) as inputs:
            if options.saved or inputs.mode is Mode.TRAIN:
                return _score(options, target, inputs, inputs, gallery, extractor, load_object, say)
            with open_inputs(source, Mode.TRAIN, batch_size) as training:
                return _score(options, target, inputs, training, gallery, extractor, load_object, say)


@contextlib.contextmanager
def _seeded(seed: int | None) -> Iterator[None]:
    """Seed each library that the user's code may draw from, without importing any."""
    with Patches() as patches:
        if seed is not None:
            random.seed(seed)
            np.random.seed(seed)
            patches.when_imported("tensorflow", lambda tf: tf.random.set_seed(seed))
            patches.when_imported("torch", lambda torch: torch.manual_seed(seed))
        yield


def _checked_for_network(source: Source, batch_size: int, options: Options) -> Source:
    """Return the data as a network takes it, unless it no longer fits the run that is to score it."""
    earlier = None
    if options.remembers_data:
        earlier = data_of_run(options.remembers_data)
    source = run_data.for_network(source, batch_size, earlier)
    if earlier:
        with open_inputs(source, Mode.TRAIN, batch_size, timeout=options.timeout) as inputs:
            run_data.refuse_if_changed(earlier, run_data.recorded(earlier, source, inputs))
    return source


def _score(
    options: Options,
    target: Target,
    inputs: Inputs,
    training: Inputs,
    gallery: Gallery,
    extractor: Extractor | None,
    load: LoadObject,
    say: Say,
) -> Result:
    """Score `inputs`, with a model that fits `training` and, unless it has weights to score at, is trained on it."""
    # Random access does not go through the pipeline, so a stall there is not looked for in its stages.
    length, names = supervised(lambda: reading.indexed_examples(inputs), timeout=options.timeout)
    sample = read_sample(training, seconds=SAMPLE_SECONDS)
    measured = None
    if options.features or (target.model is None and not options.asks_for_network):
        try:
            held = held_out.HeldExamples(sample, extractor)
            measured = _held_out_scores(options, target, inputs, training, held, length)
        except held_out.UnsuitableError as reason:
            if options.features:
                raise DsourceError(f"--features cannot be used, since {reason}. Leave it out.") from None
            say(f"Scoring with mlp and not by held-out predictions, since {reason}.")
    if measured is None:
        from dsource.models.scoring.with_network import network_for, network_scores

        network = network_for(options, target, sample, load)
        measured = network_scores(options, target, inputs, training, network, length, say)

    scores = dataclasses.replace(measured.scores, names=names)
    if sample.label_specs is not None:
        scores = dataclasses.replace(scores, class_names=nest.flatten(sample.label_specs)[0].class_names)
    scores.write_csv(options.output, options.by)
    rows = list(itertools.islice(scores.rows(options.by), options.count))
    with open_inputs(target.source, options.mode, inputs.batch_size) as shown:
        example = measured.example
        if shown.source is not inputs.source:  # People read a table's columns, and not their encoding.
            example = functools.partial(_example_at, shown)
        supervised(lambda: _collect(gallery, shown, rows, example, options.by), timeout=options.timeout)
    picture = gallery.show()
    if not length and not inputs.loader.is_one_shot:
        stream = feed_of(options, target, inputs)
        if not inputs.run(lambda: reading.is_repeatable(stream)):
            say(
                "Warning: the data changes from pass to pass, so the indices will not find these examples again. "
                "Turn off its shuffling and augmentation, or give a source with get_examples."
            )
    result = Result(
        by=options.by,
        examples=len(scores.loss),
        checkpoints=measured.checkpoints,
        trained_epochs=measured.epochs,
        not_finite=int((~np.isfinite(scores.loss + scores.self_influence)).sum()),
        top=rows,
        csv_file=options.output,
        picture_file=str(picture) if picture else None,
        held_out_model=measured.held_out_model,
    )
    if scores.is_suggested is not None:
        result = dataclasses.replace(result, suggestions=int(scores.is_suggested.sum()))
    agreement = scores.agreement()
    if agreement is None:
        return result
    return dataclasses.replace(
        result, accuracy=agreement.accuracy, chance_accuracy=agreement.chance, learned_enough=agreement.is_enough
    )


def _held_out_scores(
    options: Options, target: Target, inputs: Inputs, training: Inputs, held: held_out.HeldExamples, length: int | None
) -> Measured:
    if training is not inputs:
        training_length, _ = supervised(lambda: reading.indexed_examples(training), timeout=options.timeout)
        read_once(options, target, training, training_length, lambda batches: held.read(batches, training_length))
    first = held.count
    read_once(options, target, inputs, length, lambda batches: held.read(batches, length))
    scores, model = held_out.score(held, first, options.seed or 0)

    def example(index: int) -> Element:
        if length:  # The source has it at full size.
            return _example_at(inputs, index)
        return held.example(first + index)

    return Measured(scores, example, held_out_model=model)


def _example_at(inputs: Inputs, index: int) -> Element:
    return next(elements.examples_in(elements.to_numpy(inputs.get_examples([index]))))


def _collect(gallery: Gallery, inputs: Inputs, rows: Sequence[Row], example: Callable[[int], Element], by: str) -> None:
    """Add the top examples to the gallery as their source draws them, each with its score."""
    gallery.specs = declared_spec(inputs.source, inputs.source_mode)
    with gallery.collecting():
        for row in pulsing(rows):
            drawn = len(gallery.panels)
            add_example(inputs.source, example(row.index))
            if len(gallery.panels) > drawn:
                gallery.panels[-1] = to_panel([gallery.panels[-1], *row.caption(by)])
