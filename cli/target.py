"""Turning the TARGET of a command into a source."""

import dataclasses
import functools
import glob
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from dsource.cli.loading import exits_refused, load_object
from dsource.errors import DsourceError

if TYPE_CHECKING:
    from dsource import DataSource

__all__ = ["Target", "load_object", "load_target"]


@dataclasses.dataclass(frozen=True)
class Target:
    """What a TARGET stands for. The fields after `source` describe a script's call to `fit`, and its place."""

    name: str
    source: "DataSource"
    model: Any = None
    batch_size: int | None = None
    fit_options: dict[str, Any] = dataclasses.field(default_factory=dict)
    fit_call: tuple[str, int] | None = None


def load_target(target: str, settings: dict[str, Any], script_args: tuple[str, ...]) -> Target:
    path = Path(target).expanduser()
    if path.suffix == ".py" and path.is_file():
        return _load_script(target, path, settings, script_args)
    if script_args:
        raise DsourceError(
            f"Got the extra arguments {' '.join(script_args)!r}, which only a script takes. For {target}, pass "
            "arguments as --set KEY=VALUE, and quote a path that has spaces."
        )
    with exits_refused(target):
        return Target(target, _load_source(target, path, settings))


def _load_script(target: str, path: Path, settings: dict[str, Any], script_args: tuple[str, ...]) -> Target:
    from dsource.cli.script import run_until_fit
    from dsource.fit_data import read_fit_arguments

    if settings:
        raise DsourceError(f"--set does not apply to a script. Put its arguments after `--`: {target} -- --flag 1")
    call = run_until_fit(path, script_args)
    source, batch_size, options = read_fit_arguments(call.arguments)
    return Target(target, source, call.model, batch_size, options, call.site)


def _load_source(target: str, path: Path, settings: dict[str, Any]) -> "DataSource":
    from dsource import sources

    if target == "demo":
        return _with_settings(target, sources.DemoSource, settings)()
    if target.startswith("tfds:"):
        return _with_settings(target, functools.partial(sources.TfdsSource, target.removeprefix("tfds:")), settings)()
    if target and path.exists():
        from dsource.sources.detect import source_class_for

        return _with_settings(target, functools.partial(source_class_for(path), path), settings)()
    if target and glob.glob(target):  # noqa: PTH207
        return _with_settings(target, functools.partial(sources.TFRecordSource, target), settings)()
    if ":" in target and "://" not in target:
        return _from_object(target, load_object(target), settings)
    raise DsourceError(
        f"Unknown target {target!r}: there is no such file or folder. Give demo, tfds:NAME, a data file or folder, a "
        "training script, file.py:NAME or package.module:NAME."
    )


def _from_object(target: str, data: Any, settings: dict[str, Any]) -> "DataSource":
    from dsource import DataSource
    from dsource.adapt import as_source

    if inspect.isclass(data) and issubclass(data, DataSource):
        return _with_settings(target, data, settings)()
    if inspect.isclass(data) or (callable(data) and not hasattr(data, "__iter__") and not hasattr(data, "layers")):
        return as_source(_with_settings(target, data, settings, supplied=("mode", "batch_size")))
    if settings:
        raise DsourceError(f"--set does not apply to {target}, which is already built. Name a function or a class.")
    return as_source(data)


def _with_settings(
    target: str, function: Callable[..., Any], settings: dict[str, Any], supplied: tuple[str, ...] = ()
) -> Callable[..., Any]:
    """`function` with the values of `--set`, which are checked first so that the message can name the right ones."""
    parameters = inspect.signature(function).parameters.values()
    named = [p for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]
    unknown = [key for key in settings if key not in {p.name for p in named}]
    if unknown and not any(p.kind is p.VAR_KEYWORD for p in parameters):
        known = f"It takes: {', '.join(p.name for p in named)}." if named else "It takes none."
        raise DsourceError(f"{target} has no argument {unknown[0]!r}. {known}")
    missing = [p.name for p in named if p.default is p.empty and p.name not in (*settings, *supplied)]
    if missing:
        raise DsourceError(f"{target} needs the argument {missing[0]!r}. Pass it as --set {missing[0]}=VALUE.")
    return functools.partial(function, **settings) if settings else function
