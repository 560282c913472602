"""All that `PerExampleModel` and `privacy` take from a backend. Another backend supplies the same names."""

from dsource.models.tensorflow.batches import densify
from dsource.models.tensorflow.sampled_step import CheckpointText, SampledStep, check_private_devices, epoch_for_keras
from dsource.models.tensorflow.trainer import Trainer

__all__ = ["CheckpointText", "SampledStep", "Trainer", "check_private_devices", "densify", "epoch_for_keras"]
