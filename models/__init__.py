"""Per-example gradients, private training and losses written in Python.

`step` says what a train step on per-example gradients is, and `privacy` adds sampling, noise and a ledger. Neither
names a backend: `backend` hands out the parts in `tensorflow` or `jax`. `training` and `scoring` do the commands'
work.
"""

from typing import TYPE_CHECKING

from dsource.lazy import lazy_exports

if TYPE_CHECKING:
    from dsource.models.batch_normalization import without_batch_statistics
    from dsource.models.forward_backward import ForwardBackward
    from dsource.models.gradients import per_example_gradients, per_example_norms
    from dsource.models.hinge import HingeLoss
    from dsource.models.per_example_model import PerExampleModel
    from dsource.models.privacy.accounting import epsilon
    from dsource.models.privacy.adapting import private_adapt
    from dsource.models.privacy.model import PrivateModel
    from dsource.models.python_loss import PythonLoss, check_gradient

__all__ = [
    "ForwardBackward",
    "HingeLoss",
    "PerExampleModel",
    "PrivateModel",
    "PythonLoss",
    "check_gradient",
    "epsilon",
    "per_example_gradients",
    "per_example_norms",
    "private_adapt",
    "without_batch_statistics",
]
__getattr__ = lazy_exports(
    __name__,
    {
        "ForwardBackward": "forward_backward",
        "HingeLoss": "hinge",
        "PerExampleModel": "per_example_model",
        "PrivateModel": "privacy.model",
        "PythonLoss": "python_loss",
        "check_gradient": "python_loss",
        "epsilon": "privacy.accounting",
        "per_example_gradients": "gradients",
        "per_example_norms": "gradients",
        "private_adapt": "privacy.adapting",
        "without_batch_statistics": "batch_normalization",
    },
)
