"""Turning the TARGET of a command into a source."""

import dataclasses
import functools
import glob
import inspect
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from dsource.cli.guard.protection import current_guard
from dsource.cli.output import say
from dsource.cli.scripts.loading import (
    cannot_follow,
    exits_refused,
    load_object,
    run_to_fit,
    script_named,
    stopping_at_fit,
)
from dsource.cli.scripts.stops import Stop
from dsource.errors import DsourceError
from dsource.explain import printable
from dsource.patches import Function
from dsource.usercode import library_of

if TYPE_CHECKING:
    import keras

    from dsource.inputs import Source
    from dsource.profiling.rehearsal.fits import Fit
    from dsource.profiling.rehearsal.outcome import Outcome
    from dsource.profiling.rehearsal.pacing import Plan

_NO_LOADER = "makes its batches in its own loop, and so has no loader that dsource could read"


class NoLoaderError(DsourceError):
    """The script has trained, but on batches that no loader gave it."""


@dataclasses.dataclass(frozen=True)
class Target:
    """What a TARGET stands for. The fields after `source` describe one training of a script, by default its costliest.

    Attributes:
        fit_options: The arguments of Keras' `fit` other than the data, or for any other trainer its `epochs`.
        fit_call: The line of the trainer's call, or of the loop.
        rest_seconds: What the training spends for each step on all that is neither its input nor `step_seconds`.
        number: Which of the script's loops that take steps it is, counted from 0.
        others: The script's other trainings that have a loader.
    """

    name: str
    source: "Source"
    model: "keras.Model | None" = None
    batch_size: int | None = None
    fit_options: dict[str, Any] = dataclasses.field(default_factory=dict)
    fit_call: tuple[str, int] | None = None
    step_seconds: float | None = None
    rest_seconds: float = 0.0
    number: int = 0
    others: tuple["Target", ...] = ()


def load_target(
    target: str,
    settings: dict[str, object],
    script_args: tuple[str, ...],
    *,
    loop_timeout: float | None = None,
    on_loader: Callable[[object], None] | None = None,
    stop_at_step_of: int | None = None,
) -> Target:
    """Return what a TARGET stands for. The stages that its code builds meanwhile remember their lines.

    A script is run up to its first `fit`. With `loop_timeout`, the longest wait for a batch, it is rehearsed for a few
    steps of each training instead. `on_loader` is then told of each loader before it is first read, and the script is
    stopped at the first step of the training with the `number` `stop_at_step_of`.
    """
    from dsource.pipeline.tfdata.hooks import watch_call_sites

    script = find_script(target, settings, script_args)
    if script and loop_timeout:
        from dsource.profiling.rehearsal.pacing import Plan

        plan = Plan(timeout=loop_timeout, only_data=True, stops_at_step_of=stop_at_step_of)
        outcome = rehearse_script(target, script, plan, on_loader)
        _say_if_cut_off(outcome)
        return target_of(target, outcome)
    with watch_call_sites():
        if script:
            return _from_fit(target, run_to_fit(target, script))
        return _load_data(target, settings, script_args)


def find_script(target: str, settings: dict[str, object], script_args: tuple[str, ...]) -> Callable[[], None] | None:
    """Return a function that runs the target, if it is a script, a module, a notebook or a cell."""
    if current_guard().cell and (settings or script_args):
        raise DsourceError("Under %%dsource the cell is the target. Give only flags, and no --set.")
    script = script_named(target, script_args)
    if script and settings:
        raise DsourceError(f"--set does not apply to a script. Put its arguments after `--`: {target} -- --flag 1")
    return script


def say_if_stretched(source: "Source") -> None:
    from dsource.sources.indexed import note_on_stretching

    note = note_on_stretching(source)
    if note:
        say(note)


def rehearse_script(
    target: str, script: Callable[[], None], plan: "Plan", on_loader: Callable[[object], None] | None = None
) -> "Outcome":
    from dsource.cli.scripts.rehearsing import rehearse
    from dsource.pipeline.tfdata.hooks import watch_call_sites

    with watch_call_sites():
        return rehearse(target, script, plan, on_loader)


def target_of(target: str, outcome: "Outcome") -> Target:
    """Return the costliest training that has a loader, with the others."""
    fits = sorted(outcome.fits, key=lambda fit: fit is not outcome.costliest)
    found = [loaded for fit in fits if (loaded := _from_rehearsed(target, outcome, fit))]
    if not found:
        stop = Stop([line for line in [outcome.costliest.line] if line], problem=_NO_LOADER)
        raise NoLoaderError(str(cannot_follow(target, stop)))
    return dataclasses.replace(found[0], others=tuple(found[1:]))


def _from_rehearsed(target: str, outcome: "Outcome", fit: "Fit") -> Target | None:
    data = outcome.data_of(fit)
    if data is None:
        return None
    model = fit.keras_fit.model if fit.keras_fit else None
    loaded = Target(target, data.source, model, data.batch_size, data.options, fit.line, number=outcome.number_of(fit))
    if not outcome.is_timed(fit):
        return loaded
    rest = outcome.forecast.seconds(fit, "validation", "callback", "loop", "compile", "other")
    # A Keras model is timed by itself, so its callbacks stay in the rest.
    beside_step = outcome.seconds_beside_step(fit) if model is None else 0.0
    rest_seconds = max(0.0, rest / max(1.0, outcome.forecast.steps[fit]) - beside_step)
    step_seconds = outcome.step_seconds(fit) + beside_step
    return dataclasses.replace(loaded, step_seconds=step_seconds or None, rest_seconds=rest_seconds)


def _say_if_cut_off(outcome: "Outcome") -> None:
    from dsource.profiling.rehearsal.account import describe_ending

    ending = outcome.rehearsal.ending
    if ending and ending.reason in ("failed", "network", "slow"):
        say(printable(f"Note: {describe_ending(ending, has_meddled=outcome.rehearsal.has_meddled)}"))


def _load_data(target: str, settings: dict[str, object], script_args: tuple[str, ...]) -> Target:
    make_source = _ready_made_source(target, Path(target).expanduser())
    if make_source is None:
        with exits_refused(target):
            data = load_object(target, script_args)
            loaded = Target(target, _from_object(target, data, settings))
        if not (callable(data) or hasattr(data, "get_inputs")):  # Those prepare their data when they are first called.
            current_guard().end_start_up()
        return loaded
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
