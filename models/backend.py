"""All that the rest of `models` takes from a backend. `tensorflow` and `jax` each supply the same names."""

import contextlib
from typing import TYPE_CHECKING

import keras

if TYPE_CHECKING or keras.backend.backend() == "tensorflow":
    from dsource.models.tensorflow.batches import densify
    from dsource.models.tensorflow.measuring import Measurer, build_network, compiled
    from dsource.models.tensorflow.python_calls import losses_from_python, own_errors_unwrapped
    from dsource.models.tensorflow.sampled_step import (
        CheckpointText,
        SampledStep,
        as_train_function,
        check_private_devices,
        epoch_for_keras,
    )
    from dsource.models.tensorflow.trainer import Trainer
elif keras.backend.backend() == "jax":
    from dsource.models.jax.batches import densify
    from dsource.models.jax.measuring import Measurer, build_network, compiled
    from dsource.models.jax.python_calls import losses_from_python, own_errors_unwrapped
    from dsource.models.jax.trainer import (
        CheckpointText,
        SampledStep,
        Trainer,
        as_train_function,
        check_private_devices,
        epoch_for_keras,
    )
else:
    # The public classes can still be imported. They call `require_backend` before they use any of these.
    from dsource.models.step.wrapper import Wrapper as Trainer

    CheckpointText = Measurer = SampledStep = as_train_function = build_network = check_private_devices = None
    compiled = densify = epoch_for_keras = losses_from_python = None
    own_errors_unwrapped = contextlib.nullcontext

__all__ = [
    "CheckpointText",
    "Measurer",
    "SampledStep",
    "Trainer",
    "as_train_function",
    "build_network",
    "check_private_devices",
    "compiled",
    "densify",
    "epoch_for_keras",
    "losses_from_python",
    "own_errors_unwrapped",
]
