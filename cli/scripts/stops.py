"""Noticing where the user's code starts to train: at `Model.fit`, or at the first step of any other loop."""

import dataclasses
import inspect
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING

from dsource.explain import quote_line
from dsource.patches import Function, Patches
from dsource.profiling.rehearsal.steps import Step, watch_steps
from dsource.profiling.rehearsal.syntax import Sources
from dsource.usercode import Line, frames_from, is_users_file, user_frames, user_lines

if TYPE_CHECKING:
    import keras

_KERAS_2 = "calls the fit of Keras 2 (tf_keras), and dsource reads only that of Keras 3"
_OWN_LOOP = "trains without calling Model.fit, so it was stopped at its first step"


@dataclasses.dataclass(frozen=True)
class Stop:
    """Where the code started to train: the user's lines on the stack, innermost first.

    A call of `fit` has a `model` and its `arguments` by name. Any other stop has a `problem`.
    """

    lines: list[Line]
    model: "keras.Model | None" = None
    arguments: dict[str, object] = dataclasses.field(default_factory=dict)
    problem: str = ""

    def quote(self) -> str:
        return "".join(f"\n{quote_line(*line)}" for line in self.lines[:2])


def watch_for_training(patches: Patches, on_stop: Callable[[Stop], None]) -> None:
    """Call `on_stop` before each fit or step, which goes ahead only if that returns."""
    sources = Sources()

    def on_step(step: Step) -> None:
        if patches.is_open and (step.is_update or sources.may_update(user_frames(sys._getframe()))):
            on_stop(Stop(_user_lines(), problem=_OWN_LOOP))

    patches.when_imported("keras", lambda module: _watch_fit(module.Model, patches, on_stop))
    refuse_keras_2(patches, on_stop)
    watch_steps(patches, on_step)


def refuse_keras_2(patches: Patches, on_stop: Callable[[Stop], None]) -> None:
    def fit(original: Function, /, *args: object, **kwargs: object) -> object:
        on_stop(Stop(_user_lines(), problem=_KERAS_2))
        return original(*args, **kwargs)

    patches.wrap("tf_keras:Model.fit", fit)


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


def _user_lines() -> list[Line]:
    lines = list(user_lines(sys._getframe()))
    if any("__autograph_generated_" in frame.f_code.co_filename for frame in frames_from(sys._getframe())):
        # This one gives the lines as they were before AutoGraph rewrote them.
        frames = sys.modules["tensorflow.python.util.tf_stack"].extract_stack()
        lines = [Line(frame.filename, frame.lineno) for frame in frames if is_users_file(frame.filename)]
    return list(dict.fromkeys(reversed(lines)))


def _parameters(method: Function) -> list[str]:
    parameters = inspect.signature(method).parameters.values()
    return [parameter.name for parameter in parameters if parameter.kind is parameter.POSITIONAL_OR_KEYWORD][1:]
