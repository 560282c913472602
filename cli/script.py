"""Running a training script up to its first `Model.fit`."""

import contextlib
import dataclasses
import functools
import inspect
import sys
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

import wrapt

from dsource.cli.loading import allow_imports_from, arguments
from dsource.errors import DsourceError

_MODEL_MODULE = "keras.src.models.model"


@dataclasses.dataclass(frozen=True)
class FitCall:
    """The model, and the arguments that the script gave, by name."""

    model: Any
    arguments: dict[str, Any]


class _ReachedFit(BaseException):
    """Not an Exception, so that the script's own handlers let it pass."""


def run_until_fit(path: Path, script_args: tuple[str, ...]) -> FitCall:
    """Run a file as `python path ARGS` would, and stop it where it would start to train."""
    calls: list[FitCall] = []
    ending = "ended"
    try:
        with _fit_intercepted(calls), arguments([str(path), *script_args]):
            _run_as_main(path.resolve())
    except BaseException as error:
        # Once fit is reached, it does not matter how the script's clean-up ends.
        if isinstance(error, KeyboardInterrupt) or not (calls or isinstance(error, SystemExit)):
            raise
        if isinstance(error, SystemExit):
            ending = f"called sys.exit({error.code!r})"
    if not calls:
        raise DsourceError(
            f"{path} {ending} without calling Model.fit. If it needs arguments, put them after `--`. Otherwise name "
            f"its data as {path}:NAME or package.module:NAME (a DataSource, a Dataset, a PyDataset or a function "
            "that returns one), or give a data file or folder, tfds:NAME or demo."
        )
    return calls[0]


def _run_as_main(path: Path) -> None:
    # Not runpy, which takes the module away again: the script's functions are called, and pickled, afterwards.
    module = ModuleType("__main__")
    module.__file__ = str(path)
    allow_imports_from(path.parent)
    code = compile(path.read_bytes(), str(path), "exec", dont_inherit=True)
    sys.modules["__main__"] = module
    exec(code, vars(module))


@contextlib.contextmanager
def _fit_intercepted(calls: list[FitCall]) -> Iterator[None]:
    """Keras is patched only once the script imports it, since the script may choose the backend first."""
    active = True

    def patch(module: ModuleType) -> None:
        if not active:
            return
        # A subclass's own `fit` runs, and may change the data, until it calls this one.
        original = module.Model.fit

        @functools.wraps(original)
        def fit(model: Any, *args: Any, **kwargs: Any) -> None:
            given = inspect.signature(original).bind(model, *args, **kwargs).arguments
            calls.append(FitCall(model, dict(list(given.items())[1:])))
            raise _ReachedFit

        module.Model.fit = fit
        undo.callback(delattr, module.Model, "fit")

    with contextlib.ExitStack() as undo:
        wrapt.register_post_import_hook(patch, _MODEL_MODULE)
        try:
            yield
        finally:
            active = False
