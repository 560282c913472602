"""dsource profile"""

import dataclasses
import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

import click

from dsource.cli import options
from dsource.cli.guard.protection import current_guard
from dsource.cli.model_option import DEMO_MODEL, MODEL_HELP, load_model, resolve_model_name
from dsource.cli.output import claim_outputs, deliver, say
from dsource.cli.running import guarded
from dsource.cli.service_option import Serve, service_options, serving
from dsource.cli.target import Target, find_script, load_target, rehearse_script
from dsource.errors import DsourceError
from dsource.launchers import job_member
from dsource.models.methods import METHODS

if TYPE_CHECKING:
    import keras

    from dsource.inputs import Inputs, Source
    from dsource.profiling.measure.profiler import Settings
    from dsource.profiling.results import Profile


class _Step(NamedTuple):
    """The options that choose a model, and change its step."""

    name: str | None
    method: str | None
    clip_norm: float | None


@click.command("profile", epilog=options.TARGET_HELP)
@options.target_arguments
@click.option("--model", help=f"The step to feed: {MODEL_HELP}")
@options.step_time_option
@options.mode_option
@options.batch_size_option
@click.option("--method", type=click.Choice(METHODS), help="Time the step with per-example gradients by this method.")
@click.option(
    "--clip-norm", type=click.FloatRange(min=0, min_open=True), help="Time the step with per-example clipping."
)
@click.option("--device", help="cpu, gpu, gpu:N or tpu. By default the one that Keras would train on.")
@click.option("--devices", type=click.IntRange(min=1), default=1, help="Estimate what it takes to feed this many.")
@click.option("--duration", type=options.Duration(), default="7s", show_default=True, help="About how long to measure.")
@click.option("--timeout", type=options.Duration(), default="60s", show_default=True, help="Longest wait for a batch.")
@click.option("--max-stall", type=click.FloatRange(0, 1), help="Exit with 1 if the stall fraction is above this.")
@click.option("--trace", type=options.OutputFile(), help="Write a trace of some steps, for ui.perfetto.dev.")
@service_options
@options.json_option
@options.html_option
@guarded
def command(
    target: str,
    script_args: tuple[str, ...],
    settings: dict[str, object],
    model: str | None,
    method: str | None,
    clip_norm: float | None,
    max_stall: float | None,
    service: str | None,
    workers: int | None,
    json_path: str | None,
    html_path: str | None,
    mode: str,
    batch_size: int | None,
    step_time: float | None,
    device: str | None,
    devices: int,
    duration: float,
    timeout: float,
    trace: str | None,
) -> None:
    """Where does the training's time go, and which line is to blame?

    A script really trains for some seconds, with its loops cut short and its writes held back, and the whole run is
    forecast from that. For other data, this times the input alone, the step on dummy batches, and the two together.
    """
    from dsource.profiling.measure.profiler import Settings

    if target == "demo" and not (model or step_time):
        model = DEMO_MODEL
    step = _Step(resolve_model_name(model), method, clip_norm)
    run = Settings(
        name=target, step_time=step_time, duration=duration, device=device, devices=devices, trace=trace, progress=True
    )
    run = dataclasses.replace(run, target=options.target_words(target, settings, script_args))
    claim_outputs([json_path, html_path, trace], inputs=[target])
    script = find_script(target, settings, script_args)
    # Each of these asks about something other than the run that the script makes.
    is_changed = any([model, step_time, method, clip_norm, service, workers, batch_size, mode != "train"])
    with serving(service, workers) as serve:
        if script and not is_changed:
            result, source = _profile_script(target, script, run, timeout)
        else:
            loaded = load_target(target, settings, script_args, loop_timeout=timeout)
            result, source = _profile_data(loaded, step, run, mode, batch_size, timeout, serve), loaded.source
        result = _as_of_rank(result)
        if html_path and source:
            result = result.with_pictures(source, batch_size=batch_size)
    if max_stall is not None and result.stall_fraction is None:
        raise DsourceError("--max-stall needs a step to stall. Add --model or --step-time.")
    deliver(result, json_path, html_path)
    if max_stall is not None and (result.stall_fraction or 0) > max_stall:
        say(f"The stall fraction, {result.stall_fraction:.3f}, is above --max-stall {max_stall}.")
        raise click.exceptions.Exit(1)


def _as_of_rank(result: "Profile") -> "Profile":
    member = job_member()
    if member is None:
        return result
    waste = tuple(dataclasses.replace(each, rank=member.rank) for each in result.waste)
    return dataclasses.replace(result, rank=member.rank, ranks=member.ranks, waste=waste)


def _profile_script(
    target: str, script: Callable[[], None], run: "Settings", timeout: float
) -> tuple["Profile", "Source | None"]:
    from dsource.cli.scripts.rehearsing import NOT_REHEARSED
    from dsource.profiling.rehearsal.pacing import Plan
    from dsource.profiling.rehearsal.script_profile import profile_run

    outcome = rehearse_script(target, script, Plan(run.duration, timeout))
    result, data = profile_run(outcome, run, timeout), outcome.data_of(outcome.costliest)
    if not current_guard().allows_training:
        result = dataclasses.replace(result, notes=(NOT_REHEARSED, *result.notes))
    return result, data.source if data else None


def _profile_data(
    loaded: Target, step: _Step, run: "Settings", mode: str, batch_size: int | None, timeout: float, serve: Serve | None
) -> "Profile":
    from dsource.inputs import open_inputs
    from dsource.profiling.measure.profiler import run_profile
    from dsource.profiling.measure.waste import Training

    make_model = None
    if step.name or (loaded.model is not None and not run.step_time):
        make_model = functools.partial(_make_model, step, loaded.model)
    elif step.method or step.clip_norm:
        raise DsourceError("--method and --clip-norm change a model's step. Add --model.")
    elif mode == "train":
        run = dataclasses.replace(run, step_time=run.step_time or loaded.step_seconds)
    run = dataclasses.replace(run, training=Training.of_fit(loaded.fit_options, loaded.fit_call))
    with open_inputs(loaded.source, mode, batch_size, batched=True, timeout=timeout) as inputs:
        if serve:
            from dsource.profiling.service.probe import profile_served

            return profile_served(inputs, make_model, run, serve=serve)
        return run_profile(inputs, make_model, run)


def _make_model(step: _Step, model: "keras.Model | None", inputs: "Inputs") -> "keras.Model":
    """Return the named model, or else the script's, with a per-example step if one is asked for."""
    if step.name:
        model = load_model(step.name, inputs)
    if not (step.method or step.clip_norm):
        return model
    from dsource.profiling.measure.per_example import with_per_example_step

    return with_per_example_step(model, method=step.method or "auto", clip_norm=step.clip_norm)
