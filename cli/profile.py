"""dsource profile"""

import functools
from typing import TYPE_CHECKING

import click

from dsource.cli import options
from dsource.cli.model_option import DEMO_MODEL, MODEL_HELP, load_model, resolve_model_name
from dsource.cli.output import claim_outputs, deliver, say
from dsource.cli.running import guarded
from dsource.cli.service_option import service_options, serving
from dsource.cli.target import load_target
from dsource.errors import DsourceError
from dsource.models.methods import METHODS

if TYPE_CHECKING:
    import keras

    from dsource.inputs import Inputs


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
@click.option("--device", help="cpu, gpu or gpu:N. By default the first GPU, if there is one.")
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
    """Is the model waiting for data, and which line is to blame?

    Times the input alone, the step on dummy batches, and the two together. With no model and no step time, it times
    the input alone.
    """
    from dsource.inputs import open_inputs
    from dsource.profiling.measure.profiler import Settings, run_profile
    from dsource.profiling.measure.waste import Training

    if target == "demo" and not (model or step_time):
        model = DEMO_MODEL
    model = resolve_model_name(model)
    claim_outputs([json_path, html_path, trace], inputs=[target])
    with serving(service, workers) as serve:
        loaded = load_target(target, settings, script_args, loop_timeout=timeout)
        make_model = None
        if model or (loaded.model is not None and not step_time):
            make_model = functools.partial(_make_model, model, loaded.model, method, clip_norm)
        if not make_model and (method or clip_norm):
            raise DsourceError("--method and --clip-norm change a model's step. Add --model.")
        if max_stall is not None and not (make_model or step_time or loaded.loop):
            raise DsourceError("--max-stall needs a step to stall. Add --model or --step-time.")
        run = Settings(
            name=target,
            step_time=step_time,
            duration=duration,
            device=device,
            devices=devices,
            trace=trace,
            progress=True,
            loop=loaded.loop.consumer if loaded.loop else None,
            training=Training.of_fit(loaded.fit_options, None if loaded.loop else loaded.fit_call),
        )
        with open_inputs(loaded.source, mode, batch_size, batched=True, timeout=timeout) as inputs:
            measure = functools.partial(run_profile, inputs, make_model, run)
            if serve:
                from dsource.profiling.service.probe import profile_served

                measure = functools.partial(profile_served, inputs, make_model, run, serve=serve)
            result = loaded.loop.run(measure) if loaded.loop else measure()
            if html_path:
                result = result.with_pictures(loaded.source, batch_size=batch_size)
    deliver(result, json_path, html_path)
    if max_stall is not None and (result.stall_fraction or 0) > max_stall:
        say(f"The stall fraction, {result.stall_fraction:.3f}, is above --max-stall {max_stall}.")
        raise click.exceptions.Exit(1)


def _make_model(
    name: str | None, model: "keras.Model | None", method: str | None, clip_norm: float | None, inputs: "Inputs"
) -> "keras.Model":
    """Return the named model, or else the script's, with a per-example step if one is asked for."""
    if name:
        model = load_model(name, inputs)
    if not (method or clip_norm):
        return model
    from dsource.profiling.measure.per_example import with_per_example_step

    return with_per_example_step(model, method=method or "auto", clip_norm=clip_norm)
