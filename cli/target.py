"""Turning the TARGET of a command into a source."""

import dataclasses
import functools
import glob
import inspect
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Any

from dsource.cli.output import say
from dsource.cli.scripts.guard import current_guard
from dsource.cli.scripts.loading import (
    exits_refused,
    is_notebook,
    load_object,
    run_kernel_cell,
    run_script,
    stopping_at_fit,
)
from dsource.cli.scripts.stops import Stop
from dsource.errors import DsourceError
from dsource.patches import Function
from dsource.usercode import library_of

if TYPE_CHECKING:
    import keras

    from dsource.cli.scripts.loops import OwnLoop
    from dsource.inputs import Source


@dataclasses.dataclass(frozen=True)
class Target:
    """What a TARGET stands for. The fields after `source` describe a script's call to `fit`, or its own loop."""

    name: str
    source: "Source"
    model: "keras.Model | None" = None
    batch_size: int | None = None
    fit_options: dict[str, Any] = dataclasses.field(default_factory=dict)
    fit_call: tuple[str, int] | None = None
    loop: "OwnLoop | None" = None


def load_target(
    target: str, settings: dict[str, object], script_args: tuple[str, ...], *, loop_timeout: float | None = None
) -> Target:
    """Return what a TARGET stands for. The stages that its code builds meanwhile remember their lines.

    With `loop_timeout`, a script may train in a loop of its own, and wait that long for a batch.
    """
    from dsource.pipeline.tfdata.hooks import watch_call_sites

    with watch_call_sites():
        return _load(target, settings, script_args, loop_timeout)


def _load(target: str, settings: dict[str, object], script_args: tuple[str, ...], loop_timeout: float | None) -> Target:
    cell = current_guard().cell
    if cell:
        if settings or script_args:
            raise DsourceError("Under %%dsource the cell is the target. Give only flags, and no --set.")
        return _from_fit(target, run_kernel_cell(cell))
    path = Path(target).expanduser()
    if (path.suffix == ".py" or is_notebook(path)) and path.is_file():
        if settings:
            raise DsourceError(f"--set does not apply to a script. Put its arguments after `--`: {target} -- --flag 1")
        return _from_script(target, path, script_args, loop_timeout)
    make_source = _ready_made_source(target, path)
    if make_source is None:
        with exits_refused(target):
            return Target(target, _from_object(target, load_object(target, script_args), settings))
    if script_args:
        raise DsourceError(
            f"Got the extra arguments {' '.join(script_args)!r}, which only a script takes. For {target}, pass "
            "arguments as --set KEY=VALUE, and quote a path that has spaces."
        )
    from dsource.sources.indexed import IndexedSource
    from dsource.sources.summary import ReadingWarning

    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ReadingWarning)  # The description says the same.
        source = _with_settings(target, make_source, settings)()
    assert isinstance(source, IndexedSource)
    say(source.describe())
    return Target(target, source)


def _from_script(target: str, path: Path, script_args: tuple[str, ...], loop_timeout: float | None) -> Target:
    if loop_timeout is None:
        return _from_fit(target, run_script(path, script_args))
    from dsource.cli.scripts.loops import LoopFinder

    finder = LoopFinder(current_guard().patches, loop_timeout)
    stop = run_script(path, script_args, finder)
    loop = finder.loop
    if loop is None:
        return _from_fit(target, stop)
    return Target(target, loop.source(), fit_options={"epochs": loop.epochs}, fit_call=loop.line, loop=loop)


def _from_fit(target: str, fit: Stop) -> Target:
    from dsource.inputs import read_fit_arguments

    source, batch_size, options = read_fit_arguments(fit.arguments)
    return Target(target, source, fit.model, batch_size, options, next(iter(fit.lines), None))


def _ready_made_source(target: str, path: Path) -> Function | None:
    """Return what makes the source, or None if the target names an object of the user's."""
    from dsource import sources

    if target == "demo":
        return sources.DemoSource
    if target.startswith("tfds:"):
        return functools.partial(sources.TfdsSource, target.removeprefix("tfds:"))
    if target and (path.exists() or glob.glob(str(path), recursive=True)):  # noqa: PTH207
        return functools.partial(sources.from_path, target)
    if ":" in target and "://" not in target:
        return None
    raise DsourceError(
        f"Unknown target {target!r}: there is no such file or folder. Give demo, tfds:NAME, a data file or folder, a "
        "training script or notebook, file.py:NAME or package.module:NAME."
    )


def _from_object(target: str, data: object, settings: dict[str, object]) -> "Source":
    from dsource import DataSource
    from dsource.inputs import as_source

    def use_fit(fit: Stop) -> "Source":
        say(f"Note: {target} calls Model.fit. It was stopped there, and the data of that call is used.")
        return _from_fit(target, fit).source

    if inspect.isclass(data) and issubclass(data, DataSource):
        data = stopping_at_fit(_with_settings(target, data, settings), target, use_fit)()
    elif inspect.isclass(data) or (callable(data) and not hasattr(data, "__iter__") and not hasattr(data, "layers")):
        data = stopping_at_fit(_with_settings(target, data, settings, ("mode", "batch_size")), target, use_fit)
    elif settings:
        raise DsourceError(f"--set does not apply to {target}, which is already built. Name a function or a class.")
    if isinstance(data, DataSource):
        # The user's `get_inputs` may prepare files, as a named function may.
        build = type(data).get_inputs
        if inspect.isfunction(build) and library_of(build.__code__.co_filename) != "dsource":
            stopping = stopping_at_fit(build, target, lambda fit: use_fit(fit).get_inputs("train"))
            current_guard().patches.set(type(data), "get_inputs", stopping)
    return as_source(data)


def _with_settings(
    target: str, function: Function, settings: dict[str, object], supplied: tuple[str, ...] = ()
) -> Function:
    """Return `function` with the values of `--set`, checked first so that an error can list the right ones."""
    parameters = inspect.signature(function).parameters.values()
    named = {p.name: p for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)}
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters)
    for key in settings:
        if key not in named and not takes_any:
            raise DsourceError(f"{target} has no argument {key!r}. It takes: {', '.join(named) or 'none'}.")
    for name, parameter in named.items():
        if parameter.default is parameter.empty and name not in (*settings, *supplied):
            raise DsourceError(f"{target} needs the argument {name!r}. Pass it as --set {name}=VALUE.")
    if not settings:
        return function
    return functools.partial(function, **settings)
