"""Noticing where the user's code starts to train: at `Model.fit`, or at the first step of a loop of its own."""

import dataclasses
import functools
import inspect
import sys
import traceback
from collections.abc import Callable, Iterable
from types import ModuleType
from typing import TYPE_CHECKING

from dsource.explain import quote_line
from dsource.nest import Element
from dsource.patches import Function, Patches
from dsource.usercode import library_of

if TYPE_CHECKING:
    import keras

_STEPS = (
    "keras:Model.train_on_batch",
    "keras:Model.train_step",
    "keras:optimizers.Optimizer.apply",
    "keras:optimizers.Optimizer.stateless_apply",
    "tf_keras:Model.train_on_batch",
    "tf_keras:optimizers.Optimizer.apply_gradients",
    "tf_keras:optimizers.legacy.Optimizer.apply_gradients",
    "tensorflow:compat.v1.train.Optimizer.apply_gradients",
    "optax:apply_updates",
    "equinox:apply_updates",
)
_JAX_OPTIMIZERS = "sgd momentum nesterov adagrad rmsprop rmsprop_momentum adam adamax sm3"
_TF_VARIABLE = "tensorflow.python.ops.resource_variable_ops:ResourceVariable"
_ARRAYS = {"torch": ["torch:Tensor"], "jax": ["jax:core.Tracer", "jax._src.array:ArrayImpl"]}
_KERAS_2 = "calls the fit of Keras 2 (tf_keras), and dsource reads only that of Keras 3"
OWN_LOOP = "trains without calling Model.fit, so it was stopped at its first step"


@dataclasses.dataclass(frozen=True)
class Stop:
    """Where the code started to train: the user's lines on the stack, innermost first.

    A call of `fit` has a `model` and its `arguments` by name. A loop whose data was found has neither. Any other stop
    has a `problem`, and may have a `fix`.
    """

    lines: list[tuple[str, int]]
    model: "keras.Model | None" = None
    arguments: dict[str, object] = dataclasses.field(default_factory=dict)
    problem: str = ""
    fix: str = ""

    def quote(self) -> str:
        return "".join(f"\n{quote_line(*line)}" for line in self.lines[:2])


def watch_for_training(
    patches: Patches, on_stop: Callable[[Stop], None], on_gradient: Callable[[], object] = bool
) -> None:
    """Call `on_stop` before each fit or step, which goes ahead only if that returns. `on_gradient` is only told."""

    def on_step() -> None:
        on_stop(Stop(_user_lines(), problem=OWN_LOOP))

    def step(original: Function, /, *args: object, **kwargs: object) -> object:
        if patches.is_open:
            on_step()
        return original(*args, **kwargs)

    def keras_2_fit(original: Function, /, *args: object, **kwargs: object) -> object:
        on_stop(Stop(_user_lines(), problem=_KERAS_2))
        return original(*args, **kwargs)

    def watch_optimizers(module: ModuleType) -> None:
        patches.callback(module.register_optimizer_step_pre_hook(lambda *_: on_step()).remove)

    def jax_optimizer(original: Callable[..., Element], /, *args: object, **kwargs: object) -> object:
        optimizer = original(*args, **kwargs)
        return optimizer._replace(update_fn=functools.partial(step, optimizer.update_fn))

    for name in _JAX_OPTIMIZERS.split():
        patches.wrap(f"jax.example_libraries.optimizers:{name}", jax_optimizer)
    patches.when_imported("keras", lambda module: _watch_fit(module.Model, patches, on_stop))
    patches.wrap("tf_keras:Model.fit", keras_2_fit)
    for reference in _STEPS:
        patches.wrap(reference, step)
    patches.when_imported("torch.optim.optimizer", watch_optimizers)
    _watch_variables(patches, on_step, on_gradient)
    _ArithmeticWatcher(patches, on_step, on_gradient)


def _watch_fit(model_class: "type[keras.Model]", patches: Patches, on_stop: Callable[[Stop], None]) -> None:
    known = _parameters(model_class.fit)

    def replace_fit(cls: "type[keras.Model]") -> None:
        fit = cls.fit
        names = _parameters(fit) or known

        def stop_here(model: "keras.Model", *args: object, **kwargs: object) -> object:
            if patches.is_open:
                given = inspect.signature(fit).bind(model, *args, **kwargs)
                values = dict(zip(names, given.args[1:], strict=False)) | given.kwargs
                # Whatever an override calls its first argument, that is the data.
                values.setdefault("x", values.get(names[0]))
                on_stop(Stop(_user_lines(), model, {name: values[name] for name in values if name in known}))
            return fit(model, *args, **kwargs)

        vars(stop_here)["__wrapped__"] = fit
        patches.set(cls, "fit", stop_here)

    def watch_subclass(cls: "type[keras.Model]") -> None:
        # An override that calls another `fit` runs until it does, since it may change the data first.
        own = vars(cls).get("fit")
        if inspect.isfunction(own) and "fit" not in inspect.unwrap(own).__code__.co_names:
            replace_fit(cls)

    def init_subclass(cls: "type[keras.Model]", **options: object) -> None:
        super(model_class, cls).__init_subclass__(**options)
        watch_subclass(cls)

    replace_fit(model_class)
    # In a kernel, earlier cells have defined classes already.
    existing = model_class.__subclasses__()
    for cls in existing:
        existing.extend(cls.__subclasses__())
        watch_subclass(cls)
    patches.set(model_class, "__init_subclass__", classmethod(init_subclass))


def _watch_variables(patches: Patches, on_step: Callable[[], None], on_gradient: Callable[[], object]) -> None:
    """Catch hand-written descent in TensorFlow: a change to a variable that a tape has differentiated."""
    differentiated: dict[int, object] = {}

    def gradient(original: Function, /, target: object, sources: object, *args: object, **kwargs: object) -> object:
        on_gradient()
        for source in sys.modules["tensorflow"].nest.flatten(sources):
            # A Keras variable keeps TensorFlow's as its value.
            for variable in (source, getattr(source, "value", None)):
                if hasattr(variable, "assign"):
                    differentiated[id(variable)] = variable
        return original(target, sources, *args, **kwargs)

    def assign(original: Function, /, *args: object, **kwargs: object) -> object:
        if id(getattr(original, "__self__", original)) in differentiated:
            on_step()
        return original(*args, **kwargs)

    # Only once all of TensorFlow is imported, since that replaces these methods.
    def patch(tensorflow: ModuleType) -> None:
        for name in ("assign", "assign_sub", "assign_add"):
            patches.wrap(f"{_TF_VARIABLE}.{name}", assign)

    patches.wrap("tensorflow:GradientTape.gradient", gradient)
    patches.when_imported("tensorflow", patch)


class _ArithmeticWatcher:
    """Catches hand-written descent in PyTorch and JAX: the user's `weight - rate * gradient`, in place or not.

    Arrays lose their identity across `jax.jit` and `.data`, so a weight is known by the shape that was differentiated.
    """

    def __init__(self, patches: Patches, on_step: Callable[[], None], on_gradient: Callable[[], object]) -> None:
        self._patches, self._on_step, self._on_gradient = patches, on_step, on_gradient
        self._shapes: dict[str, set[object]] = {}
        self._last_product: object = None
        for name in ("backward", "grad"):
            patches.wrap(f"torch:autograd.{name}", self._torch_gradient)
        for name in ("grad", "value_and_grad"):
            patches.wrap(f"jax:{name}", self._jax_gradient)

    def _torch_gradient(self, original: Function, /, *args: object, **kwargs: object) -> object:
        outputs = sys.modules["torch"].utils._pytree.tree_leaves(args[:1])
        nodes, waiting = set(), [getattr(output, "grad_fn", None) for output in outputs]
        while waiting:
            node = waiting.pop()
            if node is not None and node not in nodes:
                nodes.add(node)
                waiting.extend(earlier for earlier, _ in node.next_functions)
        self._watch("torch", [getattr(node, "variable", None) for node in nodes])
        return original(*args, **kwargs)

    def _jax_gradient(self, original: Callable[..., Function], /, *args: object, **kwargs: object) -> Function:
        differentiate = original(*args, **kwargs)

        def watched(*inputs: object, **options: object) -> object:
            result = gradients = differentiate(*inputs, **options)
            if not self._patches.is_open:
                return result
            if original.__name__ == "value_and_grad" and isinstance(result, tuple):
                gradients = result[1]
            self._watch("jax", sys.modules["jax"].tree.leaves(gradients))
            return result

        vars(watched)["__wrapped__"] = differentiate
        return watched

    def _watch(self, library: str, weights: Iterable[object]) -> None:
        self._on_gradient()
        if library not in self._shapes and self._patches.is_open:
            for array in _ARRAYS[library]:
                for name in ("__mul__", "__rmul__", "__truediv__"):
                    self._patches.wrap(f"{array}.{name}", self._scale)
                for name in ("__sub__", "__rsub__", "__isub__", "__iadd__", "sub_", "add_"):
                    self._patches.wrap(f"{array}.{name}", self._update)
        shapes = self._shapes.setdefault(library, set())
        shapes.update(weight.shape for weight in weights if hasattr(weight, "shape"))

    def _scale(self, original: Function, /, *args: object, **kwargs: object) -> object:
        self._last_product = original(*args, **kwargs)
        return self._last_product

    def _update(self, original: Function, /, *args: object, **kwargs: object) -> object:
        operands = [getattr(original, "__self__", None), *args]
        is_scaled = "alpha" in kwargs or any(operand is self._last_product for operand in operands)
        shapes = {getattr(operand, "shape", "a number") for operand in operands}
        is_weight = len(shapes) == 1 and any(shapes <= known for known in self._shapes.values())
        # Above this frame are the patch's, and then the caller's.
        if is_scaled and is_weight and library_of(sys._getframe(2).f_code.co_filename) is None:
            self._on_step()
        return original(*args, **kwargs)


def _user_lines() -> list[tuple[str, int]]:
    frames: Iterable[traceback.FrameSummary] = traceback.extract_stack()
    if any("__autograph_generated_" in frame.filename for frame in frames):
        # This one gives the lines as they were before AutoGraph rewrote them.
        frames = sys.modules["tensorflow.python.util.tf_stack"].extract_stack()
    lines = [(frame.filename, frame.lineno or 0) for frame in frames if library_of(frame.filename) is None]
    return list(dict.fromkeys(reversed(lines)))


def _parameters(method: Function) -> list[str]:
    parameters = inspect.signature(method).parameters.values()
    return [parameter.name for parameter in parameters if parameter.kind is parameter.POSITIONAL_OR_KEYWORD][1:]
