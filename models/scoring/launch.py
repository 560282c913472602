"""One run of `dsource score`, from flags to files."""

import dataclasses
import itertools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import keras
import numpy as np
from tqdm import tqdm

from dsource import DsourceError, Mode, nest
from dsource.models import prepare
from dsource.models.data_sample import DataSample, read_sample
from dsource.models.networks import REFERENCE_NETWORKS
from dsource.models.scoring import checkpoints, picture, reading, scorer
from dsource.models.scoring.result import Result
from dsource.models.training.checkpoints import list_checkpoints
from dsource.models.training.compiling import compile_options
from dsource.models.training.feeding import Feed, make_feed
from dsource.models.training.launch import Target
from dsource.vis.gallery import Gallery

_EPOCHS, _BATCH_SIZE, _SAMPLE_SECONDS = 5, 128, 5


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    model: str | None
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

    @property
    def run_folder(self) -> Path | None:
        is_run = self.model not in (None, *REFERENCE_NETWORKS) and Path(str(self.model)).is_dir()
        return Path(str(self.model)) if is_run else None


def run(
    options: Options,
    *,
    load_target: Callable[[], Target],
    load_object: Callable[[str], Any],
    say: Callable[[str], None],
) -> Result:
    saved = options.checkpoints or options.run_folder
    if saved and options.epochs:
        raise DsourceError("--epochs is for training here, but there are checkpoints to score. Leave it out.")
    picture_path = Path(options.picture or Path(options.output).with_suffix(".png"))
    if picture_path == Path(options.output):
        raise DsourceError(f"The scores and the picture would both go to {picture_path}. End --output in .csv.")
    mode = Mode(options.mode)
    gallery = Gallery(options.count, picture_path, mode)
    if options.seed is not None:
        keras.utils.set_random_seed(options.seed)
    target = load_target()
    source, batch_size = target.source, options.batch_size or target.batch_size or _BATCH_SIZE
    gallery.specs = source._declared_spec(mode, None)
    length = reading.indexed_length(source, mode)
    names = None if length is None else reading.example_names(source, mode, length)
    sample = read_sample(source, Mode.TRAIN if not saved else mode, batch_size, seconds=_SAMPLE_SECONDS)
    network = _network(options, target, sample, load_object)

    def feed(mode: Mode) -> Feed:
        script_steps = target.fit_options.get("steps_per_epoch" if mode is Mode.TRAIN else "validation_steps")
        found = make_feed(source, mode, batch_size, network, options.steps_per_epoch or script_steps)
        if found.is_endless:
            raise DsourceError(f"The {mode} data is endless. Give --steps-per-epoch, or leave out its repeat().")
        return found

    stream = feed(mode) if length is None else None
    is_trained = int(network.optimizer.iterations) > 0
    epochs = 0 if saved else options.epochs if options.epochs is not None else 0 if is_trained else _EPOCHS
    with checkpoints.restored_afterwards(network):
        if saved:
            weights = checkpoints.saved_weights(network, saved)
        elif epochs:
            say(f"Training {network.name} for {epochs} epoch{'s' * (epochs > 1)}. The result is not saved.")
            weights = checkpoints.trained_weights(
                network, feed(Mode.TRAIN), epochs, target.fit_options.get("class_weight")
            )
        else:
            say("Scoring at the model's own weights. Several checkpoints rank better: see --checkpoints and --epochs.")
            weights = [network.get_weights()]
        batches = reading.streamed_batches(stream) if stream else reading.indexed_batches(source, mode, length or 0)
        with tqdm(total=length, desc="Scoring", unit=" examples", unit_scale=True, leave=False, disable=None) as bar:
            scores, top = scorer.score(network, weights, batches, by=options.by, keep=options.count, advance=bar.update)

    labels = nest.flatten(sample.label_specs)
    scores = dataclasses.replace(scores, names=names, class_names=labels[0].class_names if labels else None)
    scores.write_csv(options.output, options.by)
    rows = list(itertools.islice(scores.rows(options.by), options.count))
    drawn = picture.draw(gallery, source, rows, top, options.by)
    if stream and not reading.is_repeatable(stream):
        say(
            "Warning: the data changes from pass to pass, so the indices will not find these examples again. "
            "Turn off its shuffling and augmentation, or give a source with get_examples."
        )
    return Result(
        by=options.by,
        examples=len(scores.loss),
        checkpoints=len(weights),
        trained_epochs=epochs,
        not_finite=int((~np.isfinite(scores.loss + scores.self_influence)).sum()),
        top=rows,
        csv_file=options.output,
        picture_file=str(drawn) if drawn else None,
    )


def _network(options: Options, target: Target, sample: DataSample, load_object: Callable[[str], Any]) -> keras.Model:
    """Built and compiled. A model that clips or adds noise is scored, and trained, as its bare network."""
    name = options.model or ("mlp" if target.model is None else None)
    run = options.run_folder or (options.checkpoints if options.model is None and target.model is None else None)
    if run is not None:
        if not (run / "run.json").exists() and checkpoints.loose_files(run):
            raise DsourceError(
                f"{run} is no run of `dsource train`, so name the model too: "
                f"--model FILE.keras (or file.py:name) --checkpoints {run}"
            )
        model = list_checkpoints(run)[-1].load_network()
    elif name in REFERENCE_NETWORKS:
        model = prepare.reference_network(str(name), sample)
    else:
        model = prepare.own_model(name, load_object) if name else target.model
    network = checkpoints.bare_network(model)
    if network is not model and model.compiled:
        network.compile(**compile_options(model))
    prepare.make_ready(network, sample)
    scorer.check_has_example_losses(network)
    return network
