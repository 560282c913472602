"""The weights to score at: saved ones, or those of a brief run of training."""

import contextlib
import json
import re
import warnings
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

import keras
import numpy as np
from tqdm import tqdm

from dsource import DsourceError, elements
from dsource.explain import summary
from dsource.models.saving import load_saved
from dsource.models.training.checkpoints import list_checkpoints
from dsource.models.training.feeding import Feed

# They are all held in memory, so that the data is read only once.
MAX_CHECKPOINTS = 10
Weights = list[np.ndarray]
T = TypeVar("T")


def bare_network(model: keras.Model) -> keras.Model:
    return model.network if elements.is_a(model, "dsource", "PerExampleModel") else model


@contextlib.contextmanager
def restored_afterwards(network: keras.Model) -> Iterator[None]:
    """The model may be an object of the user's, which others still hold."""
    if not network.optimizer.built:
        network.optimizer.build(network.trainable_variables)
    variables = [*network.variables, *network.optimizer.variables]
    values = [variable.numpy() for variable in variables]
    try:
        yield
    finally:
        for variable, value in zip(variables, values, strict=True):
            variable.assign(value)


def saved_weights(network: keras.Model, path: Path) -> list[Weights]:
    """From a run of `dsource train`, or a folder of files such as ModelCheckpoint writes. Changes `network`."""
    found = []
    if (path / "run.json").exists():
        for checkpoint in spread(list_checkpoints(path)):
            checkpoint.load_weights(network)
            found.append(network.get_weights())
        return found
    files = loose_files(path)
    if not files:
        raise DsourceError(f"{path} holds no .keras or .weights.h5 files, and is no run of `dsource train`.")
    for file in spread(sorted(files, key=_natural_order)):
        _load(network, file)
        found.append(network.get_weights())
    return found


def loose_files(path: Path) -> list[Path]:
    return [file for file in path.iterdir() if file.name.endswith((".keras", ".weights.h5"))]


def trained_weights(network: keras.Model, feed: Feed, epochs: int, class_weight: Any) -> list[Weights]:
    """The weights after epochs of ordinary training. Changes `network`."""
    found, kept = [], spread(range(epochs))
    total = feed.expected_steps and feed.expected_steps * epochs

    def keep(epoch: int, logs: Any) -> None:
        if epoch in kept:
            found.append(network.get_weights())
        if not all(np.isfinite(variable.numpy()).all() for variable in network.trainable_variables):
            raise DsourceError(
                f"The weights became NaN or infinite in epoch {epoch + 1}. Look at the data with `dsource check`, or "
                "train with `dsource train --lr ... --output RUN` and give --model RUN."
            )

    with tqdm(total=total, desc="Training", unit="step", leave=False, disable=None) as bar, warnings.catch_warnings():
        if not feed.steps:  # Keras says this of any data whose length it did not know.
            warnings.filterwarnings("ignore", "Your input ran out of data")
        watch = keras.callbacks.LambdaCallback(on_epoch_end=keep, on_train_batch_end=lambda step, logs: bar.update())
        options = {"steps_per_epoch": feed.steps, "class_weight": class_weight, "shuffle": False}
        network.fit(feed.dataset, epochs=epochs, verbose=0, callbacks=[watch], **options)
    return found


def spread(items: Sequence[T]) -> list[T]:
    """At most MAX_CHECKPOINTS, evenly spaced and ending with the last."""
    count = min(len(items), MAX_CHECKPOINTS)
    return [items[-(-len(items) * place // count) - 1] for place in range(1, count + 1)]


def _natural_order(file: Path) -> list[Any]:
    return [int(part) if place % 2 else part for place, part in enumerate(re.split(r"([0-9]+)", file.name))]


def _load(network: keras.Model, file: Path) -> None:
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Skipping variable loading for optimizer")
            if _is_wrapper_file(file):
                network.set_weights(bare_network(load_saved(file, compile=False)).get_weights())
            else:
                _load_weights(network, file)
    except Exception as error:
        raise DsourceError(f"Cannot load {file} into the model: {summary(error)}") from error


def _load_weights(network: keras.Model, file: Path) -> None:
    """A file of weights alone does not say whether the network or a wrapper around it was saved."""
    try:
        network.load_weights(file)
    except ValueError as error:
        try:
            _Holder(network).load_weights(file)
        except ValueError:
            raise error from None


class _Holder(keras.Model):
    """Finds its network's weights where a PerExampleModel or PrivateModel puts them, and leaves the ledger alone."""

    def __init__(self, network: keras.Model) -> None:
        super().__init__()
        self.network, self.built = network, True

    def load_own_variables(self, store: Any) -> None:
        pass


def _is_wrapper_file(file: Path) -> bool:
    if file.suffix != ".keras":
        return False
    with zipfile.ZipFile(file) as archive:
        return json.loads(archive.read("config.json"))["class_name"] in ("PerExampleModel", "PrivateModel")
