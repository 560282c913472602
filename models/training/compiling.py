"""Applying a run's settings to its network: loss, optimizer, and the wrapper that clips."""

from collections.abc import Callable
from typing import Any

import keras

from dsource import DsourceError, elements, models, nest
from dsource.models.data_sample import DataSample
from dsource.models.prepare import DEFAULT_LEARNING_RATE, make_ready
from dsource.models.training.checkpoints import Checkpoint
from dsource.models.training.settings import DEFAULT_BATCH_SIZE, DEFAULT_DELTA, Settings, flag

# A clipped gradient is at most clip_norm long, so this is the longest step before momentum.
_CLIPPED_STEP = 0.3
# Noise needs shorter steps at small batches. Tramèr and Boneh (ICLR 2021) step 0.4 at a batch of 2,048.
_NOISY_STEP_PER_EXAMPLE = 0.0002


def find_loss(name: str | None, load_object: Callable[[str], Any]) -> Any:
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


def prepare_network(
    network: keras.Model, sample: DataSample, settings: Settings, loss: Any, resumed: Checkpoint | None
) -> None:
    """Compile `network` as the settings say, and put a resumed run's weights and optimizer state into it."""
    make_ready(network, sample, loss=loss)
    if not network.trainable_variables:
        raise DsourceError("The model has no trainable weights.")
    options = compile_options(network)
    if settings.momentum is not None:
        options["optimizer"] = _with_momentum(options["optimizer"], settings.momentum)
    if _runs_in_python(network):
        options["jit_compile"] = False
    network.compile(**options)

    optimizer = network.optimizer
    if not optimizer.built:
        optimizer.build(network.trainable_variables)
    if resumed is not None:
        resumed.load_weights(network)
        if int(optimizer.iterations.numpy()) != resumed.state.iterations:
            raise DsourceError(
                f"The optimizer's state in {resumed.folder} does not fit this optimizer. "
                "A resumed run cannot change its optimizer, or turn momentum on or off."
            )


def set_learning_rate(optimizer: keras.Optimizer, settings: Settings, *, is_users_own: bool) -> None:
    """Call this last, since loading a checkpoint puts its learning rate back."""
    if settings.lr is not None or not is_users_own:
        try:
            optimizer.learning_rate = settings.lr or _default_learning_rate(settings)
        except TypeError:
            raise DsourceError("--lr cannot replace the schedule of the model's own optimizer. Leave it out.") from None


def wrap(network: keras.Model, settings: Settings) -> keras.Model:
    """The model whose `fit` does what the settings ask. It shares the network's weights and optimizer."""
    asked = [name for name in ("clip_norm", "method") if getattr(settings, name) is not None]
    own = [
        name
        for name in ("train_step", "compute_loss")
        if getattr(type(network), name) is not getattr(keras.Model, name)
    ]
    if own:
        if asked:
            raise DsourceError(f"{flag(asked[0])} would bypass the model's own {own[0]}. Give the plain network.")
        return network
    # Plain Keras gives each device's share equal weight, however uneven the shares are.
    is_spread = (settings.devices or 1) > 1 and not any(map(_mixes_examples, network._flatten_layers()))
    if not asked and not is_spread:
        return network
    clipping: dict[str, Any] = {
        "clip_norm": settings.clip_norm,
        "microbatches": settings.microbatches,
        "method": settings.method or "auto",
    }
    if settings.is_private:
        # The seed is left out on purpose: noise that can be replayed protects nothing.
        noise: dict[str, Any] = {"noise_multiplier": settings.noise_multiplier, "target_epsilon": settings.epsilon}
        model = models.PrivateModel(network, **clipping, **noise, delta=settings.delta or DEFAULT_DELTA)
    else:
        model = models.PerExampleModel(network, **clipping)
    model.compile(**compile_options(network))
    return model


def describe(network: keras.Model) -> str:
    losses = [getattr(loss, "name", getattr(loss, "__name__", str(loss))) for loss in nest.flatten(network.loss)]
    optimizer = getattr(network.optimizer, "inner_optimizer", network.optimizer)
    rate = f"{type(optimizer).__name__} at a learning rate of {learning_rate(optimizer):.3g}"
    return " and ".join([*losses, rate])


def learning_rate(optimizer: keras.Optimizer) -> float:
    # A mirrored variable has no __float__.
    return float(keras.ops.convert_to_numpy(optimizer.learning_rate))


def compile_options(model: keras.Model) -> dict[str, Any]:
    """The arguments of the model's last `compile`, as objects: `get_compile_config` would lose unregistered ones."""
    return {**model._compile_config.config, "optimizer": model.optimizer}


def _default_learning_rate(settings: Settings) -> float:
    if settings.clip_norm is None:
        return DEFAULT_LEARNING_RATE
    if settings.is_private:
        averaged = settings.microbatches or settings.batch_size or DEFAULT_BATCH_SIZE
        return min(_CLIPPED_STEP, _NOISY_STEP_PER_EXAMPLE * averaged) / settings.clip_norm
    return max(DEFAULT_LEARNING_RATE, _CLIPPED_STEP / settings.clip_norm)


def _runs_in_python(model: keras.Model) -> bool:
    return any(getattr(loss, "runs_in_python", False) for loss in nest.flatten(model.loss))


def _mixes_examples(layer: keras.Layer) -> bool:
    return elements.is_a(layer, "keras", "BatchNormalization") and layer.trainable


def _with_momentum(optimizer: keras.Optimizer, momentum: float) -> keras.Optimizer:
    optimizer = getattr(optimizer, "inner_optimizer", optimizer)
    config = optimizer.get_config()
    if "momentum" not in config:
        raise DsourceError(f"--momentum does not apply to the model's own optimizer, {type(optimizer).__name__}.")
    return type(optimizer).from_config({**config, "momentum": momentum})
