"""Running a training script up to its first `Model.fit`."""

import contextlib
import contextvars
import dataclasses
import functools
import inspect
import sys
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

import wrapt
from greenlet import greenlet

from dsource.cli.loading import allow_imports_from, arguments
from dsource.errors import DsourceError
from dsource.usercode import library_of

_MODEL_MODULE = "keras.src.models.model"

# A script is suspended for good, never unwound. An exception would run its `finally: model.save(...)` over a trained
# model, and leave the `with` blocks that keep its data open. A suspended script is unwound when it is collected.
_suspended: list[greenlet] = []


@dataclasses.dataclass(frozen=True)
class FitCall:
    """The model, the arguments that the script gave by name, and the user's file and line of the call."""

    model: Any
    arguments: dict[str, Any]
    site: tuple[str, int] | None


def run_until_fit(path: Path, script_args: tuple[str, ...]) -> FitCall:
    """Run a file as `python path ARGS` would, and stop it where it would start to train."""
    script = greenlet(_run_as_main)
    script.gr_context = contextvars.copy_context()
    _suspended.append(script)
    try:
        with _fit_replaced(script.parent.switch), arguments([str(path), *script_args]):
            call, ending = script.switch(path.resolve()), "ended"
    except SystemExit as stop:
        call, ending = None, f"called sys.exit({stop.code!r})"
    if call is None:
        raise DsourceError(
            f"{path} {ending} without calling Model.fit. If it needs arguments, put them after `--`. Otherwise name "
            f"its data as {path}:NAME or package.module:NAME (a DataSource, a Dataset, a PyDataset or a function "
            "that returns one), or give a data file or folder, tfds:NAME or demo."
        )
    return call


def _run_as_main(path: Path) -> None:
    module = ModuleType("__main__")
    module.__file__ = str(path)
    allow_imports_from(path.parent)
    code = compile(path.read_bytes(), str(path), "exec", dont_inherit=True)
    # For good, since the script's functions are called, and pickled for workers, afterwards.
    sys.modules["__main__"] = module
    exec(code, vars(module))


@contextlib.contextmanager
def _fit_replaced(stop: Callable[[FitCall], Any]) -> Iterator[None]:
    """Keras is patched only once the script imports it, since the script may choose the backend first."""
    active = True

    def patch(module: ModuleType) -> None:
        if not active:
            return
        model, known = module.Model, _parameters(module.Model.fit)

        def init_subclass(cls: Any, **options: Any) -> None:
            super(model, cls).__init_subclass__(**options)
            # An override that calls another `fit` runs until it does, since it may change the data first.
            own = vars(cls).get("fit")
            if inspect.isfunction(own) and "fit" not in inspect.unwrap(own).__code__.co_names:
                cls.fit = _stopping(own, known, stop)
                undo.callback(setattr, cls, "fit", own)

        model.fit, model.__init_subclass__ = _stopping(model.fit, known, stop), classmethod(init_subclass)
        undo.callback(delattr, model, "fit")
        undo.callback(delattr, model, "__init_subclass__")

    with contextlib.ExitStack() as undo:
        wrapt.register_post_import_hook(patch, _MODEL_MODULE)
        try:
            yield
        finally:
            active = False


def _stopping(fit: Callable[..., Any], known: list[str], stop: Callable[[FitCall], Any]) -> Callable[..., None]:
    @functools.wraps(fit)
    def stop_here(model: Any, *args: Any, **kwargs: Any) -> None:
        given = inspect.signature(fit).bind(model, *args, **kwargs)
        names = _parameters(fit) or known
        values = dict(zip(names, given.args[1:], strict=False)) | given.kwargs
        # Whatever an override calls its first argument, that is the data.
        values.setdefault("x", values.get(names[0]))
        frames = reversed(traceback.extract_stack())
        site = next(((f.filename, f.lineno or 0) for f in frames if library_of(f.filename) is None), None)
        stop(FitCall(model, {name: value for name, value in values.items() if name in known}, site))

    return stop_here


def _parameters(method: Callable[..., Any]) -> list[str]:
    return [p.name for p in inspect.signature(method).parameters.values() if p.kind is p.POSITIONAL_OR_KEYWORD][1:]
