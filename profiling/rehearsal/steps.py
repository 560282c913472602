"""Noticing the steps of any trainer by what they all do: taking gradients, and updating weights."""

import functools
import sys
from collections.abc import Callable
from types import ModuleType
from typing import NamedTuple

from dsource.patches import Function, Patches
from dsource.profiling.rehearsal.hooks import is_traced_by_torch

# Set on a function that returns gradients.
DIFFERENTIATES = "_dsource_differentiates"
_UPDATES = (
    "keras:Model.train_on_batch",
    "keras:optimizers.Optimizer.apply",
    "keras:optimizers.Optimizer.stateless_apply",
    "tf_keras:Model.train_on_batch",
    "tf_keras:optimizers.Optimizer.apply_gradients",
    "tf_keras:optimizers.legacy.Optimizer.apply_gradients",
    "tensorflow:compat.v1.train.Optimizer.apply_gradients",
    "optax:apply_updates",
    "equinox:apply_updates",
)


class Step(NamedTuple):
    is_update: bool  # If not it is a gradient, which may also serve something else, such as a saliency map.
    is_traced: bool = False  # for a compiler, so the later steps will not show themselves
    eager_library: str = ""  # one that has a compiler, and runs this step without it
    jax_call: tuple[Callable[..., object], tuple[object, ...]] | None = None  # that gradient, with its arguments
    weights: object = None  # the optimizer or the model that is about to change, if it is at hand


def watch_steps(patches: Patches, on_step: Callable[[Step], None]) -> None:
    """Call `on_step` at each gradient and before each update."""

    def update(original: Function, /, *args: object, **kwargs: object) -> object:
        on_step(Step(True, _is_tracing(), weights=getattr(original, "__self__", None)))
        return original(*args, **kwargs)

    def tape_gradient(original: Function, /, *args: object, **kwargs: object) -> object:
        is_eager = sys.modules["tensorflow"].executing_eagerly()
        on_step(Step(False, not is_eager, "TensorFlow" * is_eager))
        return original(*args, **kwargs)

    def jax_gradient(original: Callable[..., Function], /, *args: object, **kwargs: object) -> Function:
        differentiate = original(*args, **kwargs)

        @functools.wraps(differentiate)
        def watched(*inputs: object, **options: object) -> object:
            if patches.is_open:
                is_traced = _is_tracing()
                on_step(
                    Step(False, True)
                    if is_traced
                    else Step(False, False, "JAX", (functools.partial(differentiate, **options), inputs))
                )
            return differentiate(*inputs, **options)

        setattr(watched, DIFFERENTIATES, True)
        return watched

    def watch_backward(torch: ModuleType) -> None:
        # Below `backward` and `grad`, which PyTorch's compiler knows by their identity.
        name = "_engine_run_backward" if hasattr(torch.autograd, "_engine_run_backward") else "backward"
        original = getattr(torch.autograd, name)

        @functools.wraps(original)
        def backward(*args: object, **kwargs: object) -> object:
            if not is_traced_by_torch():
                on_step(Step(False))
            return original(*args, **kwargs)

        patches.set(torch.autograd, name, backward)

    def before_torch_update(optimizer: object, *_: object) -> None:
        if not is_traced_by_torch():
            on_step(Step(True, weights=optimizer))

    def watch_optimizers(module: ModuleType) -> None:
        patches.callback(module.register_optimizer_step_pre_hook(before_torch_update).remove)

    for reference in _UPDATES:
        patches.wrap(reference, update)
    patches.wrap("tensorflow:GradientTape.gradient", tape_gradient)
    patches.wrap("jax:grad", jax_gradient)
    patches.wrap("jax:value_and_grad", jax_gradient)
    patches.when_imported("torch", watch_backward)
    patches.when_imported("torch.optim.optimizer", watch_optimizers)


def _is_tracing() -> bool:
    """Return whether `tf.function` or `jax.jit` is tracing the caller."""
    frame = sys._getframe(1)
    while frame.f_back:
        frame = frame.f_back
        if frame.f_code.co_name.startswith(("trace_to_jaxpr", "func_graph_from_py_func")):
            return True
    return False
