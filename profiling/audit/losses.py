"""Watching what the losses of PyTorch, Keras and Optax are given, and the arithmetic that stands in for them."""

import contextlib
import functools
import math
import re
import sys
from collections import Counter
from dataclasses import dataclass
from types import FrameType, ModuleType
from typing import Any

from dsource.explain import source_line
from dsource.patches import Function, Patches
from dsource.profiling.audit.rows import Shape
from dsource.profiling.audit.tokens import TokenTargets, compare_with_inputs
from dsource.usercode import Line, is_users_file, library_of, user_line

# Those that take two tensors, of which the first is the prediction.
_TORCH_LOSSES = (
    *("mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss", "poisson_nll_loss", "kl_div", "soft_margin_loss"),
    *("binary_cross_entropy", "binary_cross_entropy_with_logits", "cross_entropy", "nll_loss"),
)
_OPTAX_LOSSES = ("softmax_cross_entropy_with_integer_labels", "sigmoid_binary_cross_entropy", "huber_loss")
_ARITHMETIC = {
    "torch": ("Tensor.__sub__", "Tensor.__mul__", "Tensor.sub"),
    "tensorflow": ("Tensor.__sub__",),
    "jax": ("core.Tracer.__sub__", "core.Tracer.__rsub__"),
}
_ADDS_AN_AXIS = re.compile(r"\bNone\b|newaxis|unsqueeze|expand_dims")
_CALLS_LOOKED_AT, _MOST_EMBEDDINGS = 3, 64


@dataclass(frozen=True)
class LossCall:
    name: str
    predicted: Shape
    target: Shape
    line: Line | None = None
    is_arithmetic: bool = False  # an operator in the user's code, which need not be part of a loss


class Losses:
    """What reached the losses while `watch` was on.

    Attributes:
        calls: Each distinct call. Arithmetic is there only where it pairs every example with every other.
        ranges: The least and the greatest target, where the values could be seen.
        tokens: How the targets of a loss over ids lie to the ids that the model was given.
    """

    def __init__(self) -> None:
        self.calls: Counter[LossCall] = Counter()
        self.ranges: dict[LossCall, tuple[float, float]] = {}
        self.tokens: list[TokenTargets] = []
        self._embedded: list[tuple[Any, Any]] = []  # the ids and their vectors, since the last step's losses
        self._has_ended_step = False
        self._looks: Counter[Line | None] = Counter()

    def watch(self, patches: Patches) -> None:
        patches.set_variable("TORCH_COMPILE_DISABLE", "1")  # Compiled code would show no values, and starts slowly.
        patches.callback(self._embedded.clear)
        patches.wrap("torch.nn.functional:embedding", self._embedding)
        for name in _TORCH_LOSSES:
            patches.wrap(f"torch.nn.functional:{name}", functools.partial(self._torch_loss, name))
        for name in _OPTAX_LOSSES:
            for module in ("optax", "optax.losses"):
                patches.wrap(f"{module}:{name}", functools.partial(self._optax_loss, name))
        patches.wrap("keras:losses.Loss.__call__", self._keras_loss)
        for module, names in _ARITHMETIC.items():
            patches.when_imported(module, functools.partial(self._watch_arithmetic, patches, names))

    def _watch_arithmetic(self, patches: Patches, names: tuple[str, ...], module: ModuleType) -> None:
        """Use plain functions, as these are called far more often than a loss."""

        def watched(original: Function) -> Function:
            @functools.wraps(original)
            def operator(*args: Any, **kwargs: Any) -> object:
                if len(args) > 1 and _pairs_every_example(_shape(args[0]), _shape(args[1])):
                    self._arithmetic(args[0], args[1], sys._getframe(1))
                return original(*args, **kwargs)

            return operator

        for dotted in names:
            *parents, name = dotted.split(".")
            owner = functools.reduce(getattr, parents, module)
            patches.set(owner, name, watched(getattr(owner, name)))

    def _arithmetic(self, one: Any, other: Any, caller: FrameType) -> None:
        is_traced_copy = "__autograph_generated_" in caller.f_code.co_filename
        if not (is_users_file(caller.f_code.co_filename) or is_traced_copy):
            return
        if hasattr(one, "grad_fn"):
            if (one.grad_fn is None) == (getattr(other, "grad_fn", None) is None):
                return  # It does not set a prediction against data.
            if one.grad_fn is None:
                one, other = other, one
        line = _original_line(caller) if is_traced_copy else user_line(caller)
        if line and not _ADDS_AN_AXIS.search(source_line(*line) or ""):
            self.calls[LossCall("arithmetic", _shape(one), _shape(other), line, is_arithmetic=True)] += 1

    def _embedding(self, original: Function, *args: Any, **kwargs: Any) -> object:
        vectors = original(*args, **kwargs)
        if self._has_ended_step:
            self._embedded.clear()
            self._has_ended_step = False
        if args and len(self._embedded) < _MOST_EMBEDDINGS and sys.modules["torch"].is_grad_enabled():
            self._embedded.append((args[0], vectors))
        return vectors

    def _torch_loss(self, name: str, original: Function, *args: Any, **kwargs: Any) -> object:
        result = original(*args, **kwargs)
        predicted, target, *_ = *args, *(kwargs[key] for key in ("input", "target") if key in kwargs)
        if not getattr(predicted, "requires_grad", False):
            return result
        call = self._note(name, predicted, target)
        self._has_ended_step = True
        self._looks[call.line] += 1
        if self._looks[call.line] <= _CALLS_LOOKED_AT:
            # Values cannot be read under `vmap`, nor a gradient taken through reentrant checkpoints.
            with contextlib.suppress(RuntimeError):
                self.ranges[call] = float(target.detach().min()), float(target.detach().max())
                if name in ("cross_entropy", "nll_loss") and not target.is_floating_point():
                    ignored = kwargs.get("ignore_index", -100)
                    self.tokens += compare_with_inputs(predicted, target, ignored, self._embedded, call.line)
        return result

    def _optax_loss(self, name: str, original: Function, *args: Any, **kwargs: Any) -> object:
        self._note(name, *[*args, *kwargs.values(), None][:2])
        return original(*args, **kwargs)

    def _keras_loss(self, original: Any, *args: Any, **kwargs: Any) -> object:
        loss = getattr(original, "__self__", None)
        if loss is not None:
            target, predicted = (*args, *(kwargs[key] for key in ("y_true", "y_pred") if key in kwargs), None)[:2]
            self._note(keras_loss_name(loss), predicted, target)
        return original(*args, **kwargs)

    def _note(self, name: str, predicted: Any, target: Any) -> LossCall:
        call = LossCall(name, _shape(predicted), _shape(target), user_line(sys._getframe()))
        self.calls[call] += 1
        return call


def keras_loss_name(loss: object) -> str:
    """Return a name such as `keras.mean_squared_error`, or `keras` alone for a loss that is not Keras' own."""
    function: Any = getattr(loss, "fn", loss)
    if isinstance(function, str):
        function = sys.modules["keras"].losses.get(function)
        function = getattr(function, "fn", function)
    code = getattr(function, "__code__", None)
    if code and library_of(code.co_filename) == "keras":
        return f"keras.{function.__name__}"
    return "keras"


def _shape(value: Any) -> Shape:
    shape = getattr(value, "shape", ())
    if getattr(shape, "rank", 0) is None or getattr(value, "is_nested", False):  # TensorFlow does not know it.
        return ()
    return tuple(shape)


def _pairs_every_example(one: Shape, other: Shape) -> bool:
    """Return whether shapes such as (32, 1) and (32,) hold the same values, but broadcast to a square of them."""
    if len(one) == len(other) or not (one and other) or one[0] != other[0] or one[0] in (0, 1):
        return False
    shorter, longer = sorted((one, other), key=len)
    sizes = [math.prod(size or 2 for size in shape) for shape in (one, other)]
    return sizes[0] == sizes[1] and longer[-len(shorter)] == 1


def _original_line(frame: FrameType) -> Line | None:
    """Return the user's line for a frame of the code that AutoGraph has rewritten."""
    from tensorflow.python.util import tf_stack

    frames = [each for each in tf_stack.extract_stack() if is_users_file(each.filename)]
    return Line(frames[-1].filename, frames[-1].lineno) if frames else user_line(frame)
