"""dsource tune"""

from typing import TYPE_CHECKING

import click

from dsource.cli import options
from dsource.cli.model_option import DEMO_MODEL, MODEL_HELP, load_model, resolve_model_name
from dsource.cli.output import claim_outputs, deliver
from dsource.cli.running import guarded
from dsource.cli.target import load_target

if TYPE_CHECKING:
    import keras

    from dsource.inputs import Inputs

DEMO_EPOCHS = 5


@click.command("tune", epilog=options.TARGET_HELP)
@options.target_arguments
@click.option(
    "--epochs", type=click.IntRange(min=1), help="Epochs of training; above 1 a cache is tried. A script's own, or 1."
)
@click.option("--model", help=f"The step that caps the gain end to end: {MODEL_HELP}")
@options.step_time_option
@options.mode_option
@options.batch_size_option
@click.option("--memory-budget", metavar="SIZE", help="The most to cache, such as 4GB. A quarter of the free memory.")
@click.option("--no-parallel-python", is_flag=True, help="Never run Python code on several threads.")
@click.option("--reorder", is_flag=True, help="Also apply fixes that change the order of the examples.")
@click.option("--cache-python", is_flag=True, help="Also cache Python code, which gives the same result each epoch.")
@click.option("--duration", type=options.Duration(), default="60s", show_default=True, help="The longest search.")
@click.option("--timeout", type=options.Duration(), default="30s", show_default=True, help="Longest wait for a batch.")
@options.json_option
@options.html_option
@guarded
def command(
    target: str,
    script_args: tuple[str, ...],
    settings: dict[str, object],
    epochs: int | None,
    model: str | None,
    mode: str,
    batch_size: int | None,
    memory_budget: str | None,
    no_parallel_python: bool,
    reorder: bool,
    cache_python: bool,
    json_path: str | None,
    html_path: str | None,
    step_time: float | None,
    duration: float,
    timeout: float,
) -> None:
    """Try fixes for a slow pipeline, and measure each.

    Lists the fixes that win as edits to your code, which it never changes. Unless you allow otherwise, they keep the
    same elements in the same order.
    """
    from dsource import Mode
    from dsource.profiling.tuning.settings import Settings, budget_in_bytes
    from dsource.profiling.tuning.tuner import Request, tune

    if target == "demo":
        epochs = epochs or DEMO_EPOCHS
        if not (model or step_time):
            model = DEMO_MODEL
    model = resolve_model_name(model)
    budget = budget_in_bytes(memory_budget)  # A typing mistake should not wait for a script to load.
    claim_outputs([json_path, html_path], inputs=[target])
    loaded = load_target(target, settings, script_args, loop_timeout=timeout)
    if loaded.loop and not (model or step_time):
        step_time = loaded.loop.step_seconds()

    def make_model(inputs: "Inputs") -> "keras.Model":
        if model:
            return load_model(model, inputs)
        return loaded.model

    script_epochs = int(loaded.fit_options.get("epochs", 1)) - int(loaded.fit_options.get("initial_epoch", 0))
    has_model = model or (loaded.model is not None and not step_time)
    request = Request(
        name=target,
        settings=Settings(
            epochs=epochs or max(1, script_epochs),
            memory_budget=budget,
            parallel_python=not no_parallel_python,
            reorder=reorder,
            cache_python=cache_python,
        ),
        mode=Mode(mode),
        batch_size=batch_size,
        step_time=step_time,
        duration=duration,
        timeout=timeout,
        make_model=make_model if has_model else None,
        with_profile=bool(json_path or html_path),
        progress=True,
    )
    result = tune(loaded.source, request)
    if html_path:
        result = result.with_pictures(loaded.source, batch_size=batch_size)
    deliver(result, json_path, html_path)
