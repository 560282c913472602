"""Per-example gradients, private training and losses written in Python."""

from typing import TYPE_CHECKING

from dsource.lazy import lazy_exports

if TYPE_CHECKING:
    from dsource.models.forward_backward import ForwardBackward
    from dsource.models.gradient_check import check_gradient
    from dsource.models.hinge import HingeLoss
    from dsource.models.python_loss import PythonLoss

__all__ = [
    "ForwardBackward",
    "HingeLoss",
    "PythonLoss",
    "check_gradient",
]
__getattr__ = lazy_exports(
    __name__,
    {
        "ForwardBackward": "forward_backward",
        "HingeLoss": "hinge",
        "PythonLoss": "python_loss",
        "check_gradient": "gradient_check",
    },
)
