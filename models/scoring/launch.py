"""One run of `dsource score`, from flags to files."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import TypeVar

import keras
import numpy as np

from dsource import DsourceError, Mode, elements, nest
from dsource.inputs import Inputs, Source, open_inputs
from dsource.inputs.sources import declared_spec
from dsource.models import prepare
from dsource.models.data_sample import DataSample, read_sample
from dsource.models.networks import REFERENCE_NETWORKS
from dsource.models.scoring import checkpoints, held_out, pretrained, reading, scorer
from dsource.models.scoring.table import Result, Row, Scores
from dsource.models.training import run_data
from dsource.models.training.checkpoints import data_of_run, list_checkpoints
from dsource.models.training.compiling import bare_network
from dsource.models.training.feeding import Feed, make_feed
from dsource.models.training.launch import SAMPLE_SECONDS, LoadObject, Say, Target
from dsource.models.training.settings import DEFAULT_BATCH_SIZE, DEFAULT_EPOCHS
from dsource.nest import Element
from dsource.reading import pulsing, supervised
from dsource.vis.examples import add_example
from dsource.vis.gallery import Gallery
from dsource.vis.panels import to_panel

T = TypeVar("T")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    model: str | None
    features: str | None
    checkpoints: Path | None
    epochs: int | None
    steps_per_epoch: int | None
    batch_size: int | None
    mode: str
    by: str
    count: int
    output: str
    picture: str | None
    seed: int | None
    timeout: float

    @property
    def run_folder(self) -> Path | None:
        if self.model and self.model not in REFERENCE_NETWORKS and Path(self.model).is_dir():
            return Path(self.model)
        return None

    @property
    def saved(self) -> Path | None:
        return self.checkpoints or self.run_folder

    @property
    def remembers_data(self) -> Path | None:
        """The run or the saved model that may record how its data was read and encoded."""
        if not self.saved and self.model and self.model.endswith(".keras"):
            return Path(self.model)
        return self.saved

    @property
    def asks_for_network(self) -> bool:
        return bool(self.model or self.checkpoints) or self.epochs is not None or self.by != "loss"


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
    if options.seed is not None:
        keras.utils.set_random_seed(options.seed)
    extractor = _extractor(options.features, load_object)  # First, since later writes, as of a download, are held back.
    target = load_target()
    batch_size = options.batch_size or target.batch_size or DEFAULT_BATCH_SIZE
    source = _checked_for_network(target.source, batch_size, options)
    with open_inputs(source, options.mode, batch_size, timeout=options.timeout) as inputs:
        if options.saved or inputs.mode is Mode.TRAIN:
            return _score(options, target, inputs, inputs, gallery, extractor, load_object, say)
        with open_inputs(source, Mode.TRAIN, batch_size) as training:
            return _score(options, target, inputs, training, gallery, extractor, load_object, say)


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


@dataclasses.dataclass(frozen=True)
class _Measured:
    scores: Scores
    example: Callable[[int], Element]  # by index, for at least the highest ones
    checkpoints: int = 1
    epochs: int = 0
    held_out_model: str | None = None


def _score(
    options: Options,
    target: Target,
    inputs: Inputs,
    training: Inputs,
    gallery: Gallery,
    extractor: pretrained.Extractor | None,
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
        network = _network(options, target, sample, load)
        measured = _network_scores(options, target, inputs, training, network, length, say)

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
        stream = _feed(options, target, inputs)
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


def _extractor(name: str | None, load: LoadObject) -> pretrained.Extractor | None:
    if name is None:
        return None
    if name in pretrained.PRESETS:
        return pretrained.of_dinov2(pretrained.downloaded(name), name)
    if Path(name).is_dir():
        return pretrained.of_dinov2(Path(name), Path(name).name)
    return pretrained.of_keras_model(prepare.own_model(name, load), Path(name).name)


def _held_out_scores(
    options: Options, target: Target, inputs: Inputs, training: Inputs, held: held_out.HeldExamples, length: int | None
) -> _Measured:
    if training is not inputs:
        training_length, _ = supervised(lambda: reading.indexed_examples(training), timeout=options.timeout)
        _read_once(options, target, training, training_length, lambda batches: held.read(batches, training_length))
    first = held.count
    _read_once(options, target, inputs, length, lambda batches: held.read(batches, length))
    scores, model = held_out.score(held, first, options.seed or 0)

    def example(index: int) -> Element:
        if length:  # The source has it at full size.
            return _example_at(inputs, index)
        return held.example(first + index)

    return _Measured(scores, example, held_out_model=model)


def _example_at(inputs: Inputs, index: int) -> Element:
    return next(elements.examples_in(elements.to_numpy(inputs.get_examples([index]))))


def _network_scores(
    options: Options,
    target: Target,
    inputs: Inputs,
    training: Inputs,
    network: keras.Model,
    length: int | None,
    say: Say,
) -> _Measured:
    if not length:
        _feed(options, target, inputs)  # Endless data is refused before any training.
    epochs = options.epochs or 0
    if options.epochs is None and not options.saved and int(network.optimizer.iterations) == 0:
        epochs = DEFAULT_EPOCHS

    with checkpoints.restored_afterwards(network):
        if options.saved:
            weights = checkpoints.saved_weights(network, options.saved)
        elif epochs:
            say(f"Training {network.name} for {epochs} epoch{'s' * (epochs > 1)}. The result is not saved.")
            feed, class_weight = _feed(options, target, training, network), target.fit_options.get("class_weight")
            weights = training.run(lambda: checkpoints.trained_weights(network, training, feed, epochs, class_weight))
        else:
            say("Scoring at the model's own weights. Several checkpoints rank better: see --checkpoints and --epochs.")
            weights = [network.get_weights()]
        measure = scorer.Scorer(network, weights, by=options.by, keep=options.count, total=length)
        scores, top = _read_once(options, target, inputs, length, measure, network)
    return _Measured(scores, top.__getitem__, len(weights), epochs)


def _read_once(
    options: Options,
    target: Target,
    inputs: Inputs,
    length: int | None,
    consume: Callable[[Iterable[Element]], T],
    network: keras.Model | None = None,
) -> T:
    """Return what `consume` makes of one pass: by index if there is a `length`, and else through the pipeline."""
    if length:
        return supervised(lambda: consume(reading.indexed_batches(inputs, length)), timeout=options.timeout)
    stream = _feed(options, target, inputs, network)
    return inputs.run(lambda: consume(next(reading.epochs_of(inputs, stream))))


def _network(options: Options, target: Target, sample: DataSample, load_object: LoadObject) -> keras.Model:
    """Return the network, built and compiled. A model that clips or adds noise is scored, and trained, without."""
    name, run = options.model, options.run_folder
    if name is None and target.model is None:
        name, run = "mlp", options.checkpoints
    if run:
        if not (run / "run.json").exists() and checkpoints.loose_files(run):
            raise DsourceError(
                f"{run} is no run of `dsource train`, so name the model too: "
                f"--model FILE.keras (or file.py:name) --checkpoints {run}"
            )
        model = list_checkpoints(run)[-1].load_network()
    elif name is None:
        model = target.model
    elif name in REFERENCE_NETWORKS:
        model = prepare.reference_network(name, sample)
    else:
        model = prepare.own_model(name, load_object)
    network = bare_network(model)
    prepare.make_ready(network, sample)
    scorer.check_has_example_losses(network)
    return network


def _feed(options: Options, target: Target, inputs: Inputs, network: keras.Model | None = None) -> Feed:
    script_steps = target.fit_options.get("steps_per_epoch" if inputs.mode is Mode.TRAIN else "validation_steps")
    batch_size = inputs.batch_size or DEFAULT_BATCH_SIZE
    feed = make_feed(inputs, inputs.batches, batch_size, options.steps_per_epoch or script_steps)
    if network is not None:
        feed = feed.for_network(network)
    if feed.is_endless:
        raise DsourceError(f"The {inputs.mode} data is endless. Give --steps-per-epoch, or leave out its repeat().")
    if elements.is_tf_dataset(feed.dataset):
        from dsource.pipeline.tfdata.loader import TfLoader
        from dsource.pipeline.tfdata.stage import read_pipeline

        if isinstance(inputs.loader, TfLoader):
            inputs.loader.running = read_pipeline(feed.dataset)
    return feed


def _collect(gallery: Gallery, inputs: Inputs, rows: Sequence[Row], example: Callable[[int], Element], by: str) -> None:
    """Add the top examples to the gallery as their source draws them, each with its score."""
    gallery.specs = declared_spec(inputs.source, inputs.source_mode)
    with gallery.collecting():
        for row in pulsing(rows):
            drawn = len(gallery.panels)
            add_example(inputs.source, example(row.index))
            if len(gallery.panels) > drawn:
                gallery.panels[-1] = to_panel([gallery.panels[-1], *row.caption(by)])
