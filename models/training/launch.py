"""From flags to a prepared network, in the order that TensorFlow needs: devices, seed, data, then variables."""

import dataclasses
from collections.abc import Callable
from typing import Any, Protocol

import keras

from dsource import DataSource, DsourceError, Mode, elements
from dsource.models import prepare
from dsource.models.data_sample import DataSample, read_sample
from dsource.models.networks import DEFAULT_ACTIVATION, DEFAULT_WIDTHS, REFERENCE_NETWORKS
from dsource.models.training import compiling, devices
from dsource.models.training.checkpoints import RunFolder
from dsource.models.training.loop import train
from dsource.models.training.result import Result
from dsource.models.training.settings import DEFAULT_BATCH_SIZE, DEFAULT_EPOCHS, Settings

# Longer than when profiling, since a class that is missed here stops the run later.
_SAMPLE_SECONDS = 5


class Target(Protocol):
    @property
    def source(self) -> DataSource: ...
    @property
    def model(self) -> keras.Model | None: ...
    @property
    def batch_size(self) -> int | None: ...
    @property
    def fit_options(self) -> dict[str, Any]: ...


def run(
    settings: Settings,
    folder: RunFolder | None,
    *,
    load_target: Callable[[], Target],
    load_object: Callable[[str], Any],
    say: Callable[[str], None],
) -> Result:
    strategy = devices.make_strategy(settings.devices or 1, say)
    _seed(settings)
    target = load_target()
    settings = _with_defaults(settings, target)
    if target.fit_options.get("callbacks"):
        say("The script's callbacks are not run.")
    sample = read_sample(target.source, Mode.TRAIN, settings.batch_size, seconds=_SAMPLE_SECONDS)
    resumed = folder.last if folder else None

    # Again, so that the weights do not depend on how many numbers were drawn while the data was loaded.
    _seed(settings)
    with strategy.scope():
        if settings.model in REFERENCE_NETWORKS:
            # Another sample of the data might give a network of another shape.
            network = resumed.load_network(compile=False) if resumed else _reference_network(settings, sample, say)
        else:
            own = prepare.own_model(settings.model, load_object) if settings.model else target.model
            is_new_private_run = (
                settings.is_private and not resumed and not elements.is_a(own, "dsource", "PrivateModel")
            )
            if is_new_private_run and str(settings.model).endswith(".keras"):
                say(
                    f"The weights in {settings.model} count as public: epsilon covers only this run. "
                    "To continue a private run, use --resume or its model.keras."
                )
            network, settings = _unwrapped(devices.mirrored(own), settings)
        has_own_optimizer = getattr(network, "optimizer", None) is not None
        compiling.prepare_network(network, sample, settings, compiling.find_loss(settings.loss, load_object), resumed)
        model = compiling.wrap(network, settings)
        if resumed and settings.is_private:
            resumed.load_ledger(model)
        compiling.set_learning_rate(network.optimizer, settings, is_users_own=has_own_optimizer)
    say(f"Training {network.name} ({network.count_params():,} weights) with {compiling.describe(network)}.")
    return train(model, network, target.source, settings, folder, fit_options=target.fit_options, say=say)


def _seed(settings: Settings) -> None:
    """A resumed run keeps its seed, since the data's split into train and eval may depend on it."""
    if settings.seed is not None:
        keras.utils.set_random_seed(settings.seed)


def _with_defaults(settings: Settings, target: Target) -> Settings:
    defaults = Settings(
        model="mlp" if target.model is None else None,
        epochs=target.fit_options.get("epochs") or DEFAULT_EPOCHS,
        steps_per_epoch=target.fit_options.get("steps_per_epoch"),
        batch_size=target.batch_size or DEFAULT_BATCH_SIZE,
    )
    settings = dataclasses.replace(defaults, **settings.given())
    if settings.model == "mlp":
        shape = Settings(widths=DEFAULT_WIDTHS, activation=DEFAULT_ACTIVATION)
        settings = dataclasses.replace(shape, **settings.given())
    elif settings.widths is not None or settings.activation is not None:
        raise DsourceError("--widths and --activation apply only to --model mlp.")
    return settings


def _reference_network(settings: Settings, sample: DataSample, say: Callable[[str], None]) -> keras.Model:
    assert settings.model is not None
    shape = {name: value for name, value in settings.given().items() if name in ("widths", "activation")}
    network = prepare.reference_network(settings.model, sample, **shape)
    if (task := prepare.reference_task(sample)).has_spare_outputs:
        say(
            f"The first {len(sample.labels[0]):,} labels do not show how many classes there are, so the network has "
            f"{task.outputs} outputs. Declare them with Spec(class_names=...)."
        )
    return network


def _unwrapped(model: keras.Model, settings: Settings) -> tuple[keras.Model, Settings]:
    """A PerExampleModel or PrivateModel as its network and flags. A privacy ledger stays with the network."""
    if not (type(model).__module__.startswith("dsource.") and elements.is_a(model, "dsource", "PerExampleModel")):
        return model, settings
    own = Settings(clip_norm=model.clip_norm, microbatches=model.microbatches, method=model.method)
    if elements.is_a(model, "dsource", "PrivateModel"):
        noise = {"noise_multiplier": model.noise_multiplier, "epsilon": model.target_epsilon}
        own = dataclasses.replace(own, delta=model.delta, **({} if settings.is_private else noise))
    if model.compiled:
        model.network.compile(**compiling.compile_options(model))
    return model.network, dataclasses.replace(own, **settings.given())
