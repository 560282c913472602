"""dsource tune"""

import dataclasses
import functools
import os
import time
from typing import TYPE_CHECKING

import click

from dsource.cli import options
from dsource.cli.guard.protection import current_guard
from dsource.cli.model_option import DEMO_MODEL, MODEL_HELP, resolve_model_name
from dsource.cli.output import claim_outputs, deliver, print_diff
from dsource.cli.running import guarded
from dsource.cli.scripts.rewriting import pin_sources
from dsource.errors import DsourceError
from dsource.launchers import job_member

if TYPE_CHECKING:
    from dsource.cli.tune_target import Order
    from dsource.profiling.results import Tuning
    from dsource.profiling.tuning.source.patch import Patch

DEMO_EPOCHS = 5


@click.command("tune", epilog=options.TARGET_HELP)
@options.target_arguments
@click.option("--diff", is_flag=True, help="Print the patch alone, for `git apply`. The report goes to standard error.")
@click.option("--apply", is_flag=True, help="Make the patch's edits in your files.")
@click.option(
    "--epochs", type=click.IntRange(min=1), help="Epochs of training; above 1 a cache is tried. A script's own, or 1."
)
@click.option("--model", help=f"The step that caps the gain end to end: {MODEL_HELP}")
@options.step_time_option
@options.mode_option
@options.batch_size_option
@click.option("--memory-budget", metavar="SIZE", help="The most to cache, such as 4GB. A quarter of the free memory.")
@click.option("--no-parallel-python", is_flag=True, help="Never run Python code on more threads or processes.")
@click.option("--reorder", is_flag=True, help="Also apply fixes that change the order, or a seeded run's draws.")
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
    diff: bool,
    apply: bool,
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
    """Try fixes for a slow pipeline, and write those that win as a patch to your code.

    The patch is run in a fresh process before it is shown. Only --apply changes your files. Unless you allow
    otherwise, the fixes keep the same elements in the same order.
    """
    from dsource.cli.tune_target import Order
    from dsource.profiling.tuning.settings import Settings, budget_in_bytes

    if diff and apply:
        raise DsourceError("Give --diff or --apply, not both: --diff changes nothing, and --apply shows its diff too.")
    if job_member():
        raise DsourceError("Each rank would patch the same files. Run tune once, with one process.")
    if target == "demo":
        epochs = epochs or DEMO_EPOCHS
        if not (model or step_time):
            model = DEMO_MODEL
    order = Order(
        target=target,
        script_args=script_args,
        set_values=settings,
        settings=Settings(
            memory_budget=budget_in_bytes(memory_budget),  # A typing mistake should not wait for a script to load.
            parallel_python=not no_parallel_python,
            reorder=reorder,
            cache_python=cache_python,
        ),
        epochs=epochs,
        model=resolve_model_name(model),
        step_time=step_time,
        mode=mode,
        batch_size=batch_size,
        duration=duration,
        timeout=timeout,
    )
    claim_outputs([json_path, html_path], inputs=[target])
    result, patch = _tune(order, with_pictures=bool(html_path))
    guard = current_guard()
    try:
        if patch and apply:
            guard.outside(patch.apply)
            result = dataclasses.replace(result, applied=True)
    finally:  # A patch that is refused is still shown.
        if patch and diff and json_path != "-":
            print_diff(patch.diff(guard.folder))
        deliver(result, json_path, html_path, aside=diff)


def _tune(order: "Order", *, with_pictures: bool) -> tuple["Tuning", "Patch | None"]:
    from dsource.cli.tune_target import fresh_process, rehearse, sharing_the_gpu
    from dsource.machine import memory_in_use
    from dsource.pipeline.construction import keeping_loaders
    from dsource.profiling.tuning.patcher import Script
    from dsource.profiling.tuning.tuner import tune

    guard, variables = current_guard(), dict(os.environ)
    texts: dict[str, bytes] = {}
    pin_sources(guard.patches, texts)
    started, memory = time.monotonic(), memory_in_use()
    with sharing_the_gpu(), keeping_loaders() as made:
        source, request, watch = rehearse(order)
        again = dataclasses.replace(order, rehearsed=dataclasses.replace(request, make_model=None))
        script = Script(
            texts=texts,
            made=made,
            watch=watch,
            arguments=order.script_args,
            folder=guard.folder,
            load_seconds=time.monotonic() - started,
            load_bytes=memory_in_use() - memory,
            start=None if guard.cell else functools.partial(fresh_process, again, guard.folder, variables),
        )
        result, patch = tune(source, request, script)
    if with_pictures:
        result = result.with_pictures(source, batch_size=order.batch_size)
    return result, patch
