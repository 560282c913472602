"""Applying a run's settings to its network: loss, optimizer, and the wrapper that clips."""

import dataclasses
from collections.abc import Callable

import keras
import numpy as np

from dsource import DsourceError, elements, keras_compat, models, nest
from dsource.keras_compat import Config, LossArgument
from dsource.models.data_sample import DataSample
from dsource.models.prepare import DEFAULT_LEARNING_RATE, make_ready
from dsource.models.privacy.adapting import unaccounted_layers
from dsource.models.privacy.settings import GROUP, ROW
from dsource.models.step.independence import runs_in_python
from dsource.models.training.checkpoints import Checkpoint
from dsource.models.training.settings import DEFAULT_BATCH_SIZE, Settings, flag

# A clipped gradient is at most clip_norm long, so this is the longest step before momentum.
_CLIPPED_STEP = 0.3
# Noise needs shorter steps at small batches. Tramèr and Boneh (ICLR 2021) step 0.4 at a batch of 2,048.
_NOISY_STEP_PER_EXAMPLE = 0.0002


def is_private(model: keras.Model) -> bool:
    return elements.is_a(model, "dsource", "PrivateModel")


def bare_network(model: keras.Model) -> keras.Model:
    """Return the network in a PerExampleModel or PrivateModel, compiled as that is. Its ledger stays with it."""
    if not elements.is_a(model, "dsource", "PerExampleModel"):
        return model
    if model.compiled:
        model.network.compile(**keras_compat.compile_arguments(model))
    return model.network


def unwrap(model: keras.Model, settings: Settings) -> tuple[keras.Model, Settings]:
    """Return the bare network, and the settings with the wrapper's own filled in. A user's subclass stays whole."""
    if not (type(model).__module__.startswith("dsource.") and elements.is_a(model, "dsource", "PerExampleModel")):
        return model, settings
    own = Settings(clip_norm=model.clip_norm, microbatches=model.microbatches, method=model.method)
    if is_private(model):
        is_public = not unaccounted_layers(model.network, model.public_statistics) and bool(model.public_statistics)
        own = dataclasses.replace(own, delta=model._delta, public_statistics=is_public or None)
        if model.privacy_unit not in (ROW, GROUP):
            own = dataclasses.replace(own, privacy_unit=model.privacy_unit)
        if not settings.is_private:
            own = dataclasses.replace(own, noise_multiplier=model.noise_multiplier, epsilon=model.target_epsilon)
    return bare_network(model), settings.over(own)


def prepare_model(
    network: keras.Model,
    sample: DataSample,
    settings: Settings,
    load_object: Callable[[str], object],
    resumed: Checkpoint | None,
    *,
    weighs_metrics: bool,
) -> keras.Model:
    """Compile `network` and resume it. Return the model to fit, which shares its weights and optimizer."""
    has_own_optimizer = getattr(network, "optimizer", None) is not None
    make_ready(network, sample, loss=_find_loss(settings.loss, load_object))
    if not network.trainable_variables:
        raise DsourceError("The model has no trainable weights.")
    options = keras_compat.compile_arguments(network)
    if weighs_metrics and options.get("metrics") and not options.get("weighted_metrics"):
        options |= {"metrics": None, "weighted_metrics": options["metrics"]}
    if settings.momentum is not None:
        options["optimizer"] = _with_momentum(options["optimizer"], settings.momentum)
    if runs_in_python(network.loss) and keras.backend.backend() == "tensorflow":
        options["jit_compile"] = False
    network.compile(**options)

    optimizer = network.optimizer
    if not optimizer.built:
        optimizer.build(network.trainable_variables)
    if resumed:
        resumed.load_weights(network)
        if int(optimizer.iterations.numpy()) != resumed.state.iterations:
            raise DsourceError(
                f"The optimizer's state in {resumed.folder} does not fit this optimizer. "
                "A resumed run cannot change its optimizer, or turn momentum on or off."
            )
    model = _wrap(network, settings)
    if resumed and settings.is_private:
        resumed.load_ledger(model)
    # Last, since loading a checkpoint puts its learning rate back.
    if settings.lr is not None or not has_own_optimizer:
        try:
            network.optimizer.learning_rate = settings.lr or _default_learning_rate(settings)
        except TypeError:
            raise DsourceError("--lr cannot replace the schedule of the model's own optimizer. Leave it out.") from None
    return model


def describe(network: keras.Model) -> str:
    losses = [getattr(loss, "name", getattr(loss, "__name__", str(loss))) for loss in nest.flatten(network.loss)]
    optimizer = getattr(network.optimizer, "inner_optimizer", network.optimizer)
    return " and ".join([*losses, f"{type(optimizer).__name__} at a learning rate of {learning_rate(optimizer):.3g}"])


def learning_rate(optimizer: keras.Optimizer) -> float:
    return float(keras.ops.convert_to_numpy(optimizer.learning_rate))  # A mirrored variable has no __float__.


def loss_has_value(network: keras.Model) -> bool:
    """Return False for a PythonLoss that has only a gradient."""
    return all(getattr(loss, "value", True) is not None for loss in nest.flatten(network.loss))


def has_diverged(network: keras.Model) -> bool:
    return not all(np.isfinite(variable.numpy()).all() for variable in network.trainable_variables)


def _find_loss(name: str | None, load_object: Callable[[str], object]) -> LossArgument:
    if name is None:
        return None
    if name == "hinge":
        return models.HingeLoss()
    if ":" in name:
        item = load_object(name)
        if not callable(item):
            raise DsourceError(f"{name} is a {type(item).__name__}. Name a Loss, or a function of (labels, scores).")
        return item() if isinstance(item, type) else item
    # Keras' own names for these would read logits as probabilities.
    if name.lower().endswith("crossentropy"):
        return "crossentropy"
    try:
        return keras.losses.get(name)
    except ValueError:
        raise DsourceError(
            f"Unknown loss {name!r}. Give crossentropy, hinge, the name of a Keras loss such as mse, or file.py:name."
        ) from None


def _wrap(network: keras.Model, settings: Settings) -> keras.Model:
    asked = [name for name in ("clip_norm", "method") if getattr(settings, name) is not None]
    for method in ("train_step", "compute_loss"):
        if getattr(type(network), method) is not getattr(keras.Model, method):
            if asked:
                raise DsourceError(f"{flag(asked[0])} would bypass the model's own {method}. Give the plain network.")
            return network
    # Plain Keras gives each device's part of a batch equal weight, however uneven the parts are.
    is_spread = (settings.devices or 1) > 1 and not any(map(_mixes_examples, keras_compat.all_layers(network)))
    if not asked and not is_spread:
        return network
    options: Config = {"clip_norm": settings.clip_norm, "microbatches": settings.microbatches}
    options["method"] = settings.method or "auto"
    if settings.is_private:
        # The seed is left out on purpose: noise that can be replayed protects nothing.
        options |= {"noise_multiplier": settings.noise_multiplier, "target_epsilon": settings.epsilon}
        options["public_statistics"] = bool(settings.public_statistics)
        model = models.PrivateModel(network, **options, delta=settings.delta)
    else:
        model = models.PerExampleModel(network, **options)
    model.compile(**keras_compat.compile_arguments(network))
    return model


def _default_learning_rate(settings: Settings) -> float:
    if settings.clip_norm is None:
        return DEFAULT_LEARNING_RATE
    if settings.is_private:
        averaged = settings.microbatches or settings.batch_size or DEFAULT_BATCH_SIZE
        return min(_CLIPPED_STEP, _NOISY_STEP_PER_EXAMPLE * averaged) / settings.clip_norm
    return max(DEFAULT_LEARNING_RATE, _CLIPPED_STEP / settings.clip_norm)


def _mixes_examples(layer: keras.Layer) -> bool:
    return isinstance(layer, keras.layers.BatchNormalization) and layer.trainable


def _with_momentum(optimizer: keras.Optimizer, momentum: float) -> keras.Optimizer:
    optimizer = getattr(optimizer, "inner_optimizer", optimizer)
    config = optimizer.get_config()
    if "momentum" not in config:
        raise DsourceError(f"--momentum does not apply to the model's own optimizer, {type(optimizer).__name__}.")
    return type(optimizer).from_config({**config, "momentum": momentum})
