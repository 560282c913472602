"""The weights to score at: saved ones, or those of a brief run of training."""

import contextlib
import json
import math
import re
import warnings
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TypeVar

import keras
import numpy as np
from tqdm import tqdm

from dsource import DsourceError, elements, keras_compat
from dsource.explain import summary
from dsource.inputs import Inputs
from dsource.models.backend import own_errors_unwrapped
from dsource.models.saving import load_saved
from dsource.models.scoring.reading import epochs_of
from dsource.models.training.checkpoints import list_checkpoints
from dsource.models.training.compiling import bare_network, has_diverged
from dsource.models.training.feeding import Feed, with_class_weights
from dsource.models.training.reporting import no_batches_error
from dsource.nest import Batch
from dsource.reading import working

# They are all held in memory, so that the data is read only once.
MAX_CHECKPOINTS = 10
Weights = list[np.ndarray]
T = TypeVar("T")


@contextlib.contextmanager
def restored_afterwards(network: keras.Model) -> Iterator[None]:
    """Put the weights and the optimizer back after the block. The model may be an object that the user holds."""
    if not network.optimizer.built:
        with _own_scope(network):
            network.optimizer.build(network.trainable_variables)
    variables = [*network.variables, *network.optimizer.variables]
    values = [variable.numpy() for variable in variables]
    try:
        yield
    finally:
        for variable, value in zip(variables, values, strict=True):
            variable.assign(value)


def saved_weights(network: keras.Model, path: Path) -> list[Weights]:
    """Return the weights in a run of `dsource train`, or in files as ModelCheckpoint writes. Changes `network`."""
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


def trained_weights(
    network: keras.Model, inputs: Inputs, feed: Feed, epochs: int, class_weight: Mapping[int, float] | None
) -> list[Weights]:
    """Return the weights after epochs of ordinary training. Changes `network`.

    `fit` waits for a batch and takes its step in one call, where a stall could not be told from a slow step.
    """
    found, kept = [], spread(range(epochs))
    total = feed.expected_steps and feed.expected_steps * epochs
    with tqdm(total=total, desc="Training", unit="step", leave=False, disable=None) as bar:
        for epoch, batches in zip(range(epochs), epochs_of(inputs, feed), strict=False):
            steps = 0
            for batch in batches:
                with working(), own_errors_unwrapped():
                    _take_step(network, with_class_weights(batch, class_weight))
                steps += 1
                bar.update()
            if not steps:
                raise no_batches_error(epoch + 1)
            if has_diverged(network):
                raise DsourceError(
                    f"The weights became NaN or infinite in epoch {epoch + 1}. Look at the data with `dsource check`, "
                    "or train with `dsource train --lr ... --output RUN` and give --model RUN."
                )
            if epoch in kept:
                found.append(network.get_weights())
    return found


def _own_scope(network: keras.Model) -> contextlib.AbstractContextManager[object]:
    if keras.backend.backend() == "tensorflow":
        return network.distribute_strategy.scope()
    return contextlib.nullcontext()


def _take_step(network: keras.Model, batch: Batch) -> None:
    if keras.backend.backend() != "tensorflow":
        network.train_on_batch(*elements.unpack(batch))
        return
    strategy = keras_compat.own_strategy(network)
    if strategy and network.train_function is None:  # Its replicas cannot make the metrics' variables.
        with strategy.scope():
            keras_compat.build_for_training(network, batch)
    network.make_train_function()
    network.train_function(iter([batch]))


def spread(items: Sequence[T]) -> list[T]:
    """Return at most MAX_CHECKPOINTS, evenly spaced and ending with the last."""
    count = min(len(items), MAX_CHECKPOINTS)
    return [items[math.ceil(len(items) * place / count) - 1] for place in range(1, count + 1)]


def _natural_order(file: Path) -> list[int | str]:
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

    def load_own_variables(self, store: object) -> None:
        pass


def _is_wrapper_file(file: Path) -> bool:
    if file.suffix != ".keras":
        return False
    with zipfile.ZipFile(file) as archive:
        return json.loads(archive.read("config.json"))["class_name"] in ("PerExampleModel", "PrivateModel")
