"""Set-ups under which the steps would not be the ones that the ledger describes."""

from typing import TYPE_CHECKING, Any

import keras
import tensorflow as tf

from dsource.errors import DsourceError
from dsource.models.engine.core import Engine
from dsource.models.privacy.ledger import Ledger

if TYPE_CHECKING:
    from dsource.models.privacy.model import PrivateModel


def check_strategy(strategy: tf.distribute.Strategy) -> None:
    is_default = strategy is tf.distribute.get_strategy() and not tf.distribute.has_strategy()
    if not is_default and type(strategy) not in (tf.distribute.MirroredStrategy, tf.distribute.OneDeviceStrategy):
        name = type(strategy).__name__.replace("CollectiveAllReduce", "MultiWorkerMirrored")
        raise DsourceError(
            f"PrivateModel cannot keep its guarantee under {name}: it needs one process to draw "
            "each batch, add the noise once and count the steps. Use MirroredStrategy, or no strategy."
        )


def check_optimizer(optimizer: Any) -> None:
    if isinstance(optimizer, keras.optimizers.LossScaleOptimizer):
        raise DsourceError(
            "PrivateModel cannot use a LossScaleOptimizer, whose scale would follow the data without noise. "
            "Pass the optimizer inside it, with a fixed loss_scale_factor if gradients underflow."
        )
    if getattr(optimizer, "gradient_accumulation_steps", None):
        raise DsourceError(
            "PrivateModel makes one update from each Poisson batch, so it refuses gradient_accumulation_steps. "
            "Raise batch_size instead: a large batch is processed in chunks of memory_limit bytes."
        )


def check_layers(engine: Engine) -> None:
    if not engine.network.variables:
        raise DsourceError("The network has no trainable weights.")
    for variable in engine.network.variables:
        if variable.dtype in ("float16", "bfloat16"):
            raise DsourceError(
                f"{variable.path!r} is {variable.dtype}, in which rounding the sum lets one example move it by more "
                f"than clip_norm. Use the dtype policy mixed_{variable.dtype}, which keeps the weights in float32."
            )
    if names := engine.facts.data_updated_layers:
        raise DsourceError(
            f"{', '.join(map(repr, names))} updates its state from the data, without clipping or noise. "
            "Remove it, or freeze it with trainable=False if that stops the updates."
        )


def check_stream(model: "PrivateModel") -> None:
    if model.target_epsilon is not None:
        raise DsourceError(
            "A target epsilon cannot be kept on ready-made batches, which are not Poisson samples. Call fit with "
            "arrays or a DataSource with get_examples, or give only a noise multiplier to train without a guarantee."
        )


def check_budget_applies(model: "PrivateModel") -> None:
    """With a fixed seed, a test may still see the budget at work."""
    if set(Ledger(model.network).reasons_for_no_guarantee()) - {"seed"}:
        raise DsourceError(
            f"The model cannot keep a target epsilon, since {model.no_guarantee}. Start from new weights."
        )
