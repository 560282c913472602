"""One run of `dsource train`, from a network and a source to a result."""

import math
import re
import warnings
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from dsource import DataSource, DsourceError, MissingModeError, Mode, nest
from dsource.models.privacy.sampling import examples_of_source
from dsource.models.training.checkpoints import Epoch, RunFolder, State
from dsource.models.training.feeding import Feed, make_feed
from dsource.models.training.progress import Progress
from dsource.models.training.result import Privacy, Result
from dsource.models.training.settings import Settings


def train(
    model: keras.Model,
    network: keras.Model,
    source: DataSource,
    settings: Settings,
    folder: RunFolder | None,
    *,
    fit_options: dict[str, Any],
    say: Callable[[str], None],
) -> Result:
    """Fit `model`, which is `network` or wraps it, up to `settings.epochs`. `fit_options` are a script's own."""
    assert settings.epochs and settings.batch_size
    resumed = folder.last if folder else None
    history = list(resumed.state.history) if resumed else []
    private = model if settings.is_private else None
    data, steps = _training_data(source, network, settings)
    validation = _validation(source, settings.batch_size, network, fit_options.get("validation_steps"), say)

    def keep(epoch: Epoch) -> None:
        _refuse_diverged(network, epoch)
        history.append(epoch)
        if folder:
            state = State(history=tuple(history), iterations=int(network.optimizer.iterations.numpy()))
            folder.save_epoch(network, state, private)

    if folder:
        folder.begin(settings)
    has_no_value = any(getattr(loss, "value", True) is None for loss in nest.flatten(network.loss))
    if len(history) < settings.epochs:
        _fit(
            model,
            Progress(settings.epochs, steps, keep, hidden=("loss", "val_loss") if has_no_value else ()),
            say,
            **data,
            validation_data=None if validation is None else validation.dataset,
            validation_steps=None if validation is None else validation.steps,
            class_weight=fit_options.get("class_weight"),
            initial_epoch=len(history),
            epochs=settings.epochs,
        )
    return Result(
        settings=settings,
        resumed_after_epoch=resumed.epoch if resumed else None,
        history=history,
        metrics=history[-1].metrics,
        privacy=None if private is None else _privacy(private),
        model_file=str(folder.save_model(network if private is None else private)) if folder else None,
    )


def _training_data(source: DataSource, network: keras.Model, settings: Settings) -> tuple[dict[str, Any], int | None]:
    """The arguments of `fit` that give it data, and the steps to expect in an epoch."""
    assert settings.batch_size
    if settings.is_private and examples_of_source(source, None) is not None:
        return {"x": source, "batch_size": settings.batch_size, "steps_per_epoch": settings.steps_per_epoch}, None
    feed = make_feed(source, Mode.TRAIN, settings.batch_size, network, settings.steps_per_epoch)
    if feed.is_endless:
        raise DsourceError("The training data is endless, so an epoch would never finish. Give --steps-per-epoch.")
    return {"x": feed.dataset, "steps_per_epoch": feed.steps, "shuffle": False}, feed.expected_steps


def _privacy(model: keras.Model) -> Privacy:
    spent = model.epsilon()
    return Privacy(
        epsilon=spent if math.isfinite(spent) else None,
        delta=model.delta,
        noise_multiplier=model.noise_multiplier,
        no_guarantee=model.no_guarantee,
    )


def _validation(
    source: DataSource, batch_size: int, network: keras.Model, steps: int | None, say: Callable[[str], None]
) -> Feed | None:
    try:
        feed = make_feed(source, Mode.EVAL, batch_size, network, steps)
    except MissingModeError:
        say("No validation: the data has no eval mode.")
        return None
    if feed.is_endless or feed.is_unlabelled:
        say(f"No validation: the eval data {'is endless' if feed.is_endless else 'has no labels'}.")
        return None
    return feed


def _fit(model: keras.Model, progress: Progress, say: Callable[[str], None], **options: Any) -> None:
    try:
        with warnings.catch_warnings():
            if not options.get("steps_per_epoch"):  # Keras says this of any data whose length it did not know.
                warnings.filterwarnings("ignore", "Your input ran out of data")
            warnings.showwarning = lambda message, *where, **more: say(f"Warning: {message}")
            model.fit(**options, verbose=0, callbacks=[progress])
    except tf.errors.OpError as error:
        # TensorFlow wraps what a Python loss or the label check says in pages of its own.
        own = re.search(r"(?s)DsourceError: (.*?)(?:\nTraceback|\n\nTraceback|\]\n|\n\t \[\[)", error.message)
        if own is None:
            raise
        raise DsourceError(own[1].strip()) from error
    finally:
        progress.close()


def _refuse_diverged(network: keras.Model, epoch: Epoch) -> None:
    if not all(np.isfinite(variable.numpy()).all() for variable in network.trainable_variables):
        raise DsourceError(
            f"The weights became NaN or infinite in epoch {epoch.epoch}, which was not saved. "
            f"Lower --lr (it was {epoch.learning_rate:.3g}), add --clip-norm, or look at the data with `dsource check`."
        )
