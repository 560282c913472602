"""A Keras model that trains on clipped per-example gradients."""

import math
import numbers

import keras

from dsource.errors import DsourceError
from dsource.keras_compat import Config, Logs
from dsource.models.backend import Trainer
from dsource.models.methods import MEMORY_LIMIT, Choice, check_options, require_backend
from dsource.models.step.recipe import Recipe
from dsource.models.step.seen_weights import SeenWeights
from dsource.nest import Element


@keras.saving.register_keras_serializable(package="dsource")
class PerExampleModel(Trainer):
    """Trains `network` on the mean, not the sum, of its examples' gradients, each clipped to L2 norm `clip_norm`.

    With `microbatches`, each batch is split into that many runs of examples, and their mean gradients are clipped
    instead. Sample weights and activity penalties are inside the clip; weight penalties are added after it.
    The logs gain `gradient_norm` (the mean before clipping) and `clipped_share`.

    `method` and `memory_limit` are as for `per_example_gradients`.
    """

    def __init__(
        self,
        network: keras.Model,
        *,
        clip_norm: float | None = None,
        microbatches: int | None = None,
        method: str = "auto",
        memory_limit: int = MEMORY_LIMIT,
        **kwargs: object,
    ) -> None:
        require_backend(type(self).__name__)
        check_options(method, memory_limit)
        if clip_norm is not None and not (isinstance(clip_norm, numbers.Real) and 0 < clip_norm < math.inf):
            raise DsourceError(f"clip_norm is a positive number, or None for no clipping, not {clip_norm!r}.")
        if microbatches is not None and not (isinstance(microbatches, numbers.Integral) and microbatches > 0):
            raise DsourceError(
                f"microbatches is a positive whole number, or None to clip each example, not {microbatches!r}."
            )
        super().__init__(network, clips=clip_norm is not None, method=method, memory_limit=memory_limit, **kwargs)
        self.clip_norm: float | None = None if clip_norm is None else float(clip_norm)
        self.microbatches: int | None = None if microbatches is None else int(microbatches)

    def gradient_plan(self, x: Element = None, y: Element = None) -> list[Choice]:
        """Return the method for each trainable variable and the reason for it, as `(variable, method, reason)`.

        It is the plan for the batch `x, y`, or without one, the plan that training last used.
        """
        if x is not None:
            self._plan_step((x, y))
        if self._untracked.latest_plan is None:
            raise DsourceError("There is no plan yet. Pass a batch, as in gradient_plan(x, y), or call fit first.")
        return list(self._untracked.latest_plan)

    def train_step(self, data: Element) -> Logs:
        SeenWeights(self.network).bind()  # A PrivateModel around it must not take what these steps learn as public.
        return self._take_step(data, Recipe(self.clip_norm, self.microbatches))

    def get_config(self) -> Config:
        options = ("clip_norm", "microbatches", "method", "memory_limit")
        return {**super().get_config(), **{name: getattr(self, name) for name in options}}
