"""dsource train"""

import dataclasses
import functools
import math
from collections.abc import Callable
from pathlib import Path

import click

from dsource.cli.guard.protection import current_guard
from dsource.cli.model_option import MODEL_HELP, load_model_object, resolve_model_name
from dsource.cli.options import TARGET_HELP, json_option, target_arguments
from dsource.cli.output import claim_outputs, deliver_text, say
from dsource.cli.running import guarded
from dsource.cli.scripts.loading import load_object
from dsource.cli.service_option import service_options, serving
from dsource.cli.target import Target, load_target, say_if_stretched
from dsource.errors import DsourceError
from dsource.models.methods import METHODS, require_backend
from dsource.models.networks import REFERENCE_NETWORKS
from dsource.models.training.checkpoints import RunFolder
from dsource.models.training.settings import DEFAULT_BATCH_SIZE, DEFAULT_EPOCHS, NOT_PRIVATE, RunData, Settings

_MAX_DEVICES = 64


class Number(click.FloatRange):
    def convert(self, value: float, param: click.Parameter | None, ctx: click.Context | None) -> float:
        number = super().convert(value, param, ctx)
        if not math.isfinite(number):
            self.fail(f"{value} is not a finite number.", param, ctx)
        return number


def _widths(ctx: click.Context, param: click.Parameter, text: str | None) -> tuple[int, ...] | None:
    if text is None:
        return None
    return tuple(COUNT(word, param, ctx) for word in text.replace(",", " ").split())


def _gathering_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Pass the options that are fields of `Settings` as the one parameter `flags`."""

    @functools.wraps(command)
    def wrapper(**options: object) -> None:
        flags = {field.name: options.pop(field.name) for field in dataclasses.fields(Settings)}
        command(flags=Settings(**flags), **options)  # type: ignore[arg-type]

    return wrapper


COUNT, POSITIVE = click.IntRange(min=1), Number(min=0, min_open=True)


@click.command(epilog=TARGET_HELP)
@target_arguments
@click.option("--model", help=f"{MODEL_HELP}  [default: a script's own, or mlp; if private, linear]")
@click.option("--widths", callback=_widths, metavar="N,N", help="The hidden layers of mlp.  [default: 128,64]")
@click.option("--activation", help="The activation of mlp.  [default: relu]")
@click.option("--loss", help="crossentropy, hinge, a Keras name, or file.py:NAME.  [default: what suits the labels]")
@click.option("--epochs", type=COUNT, help=f"The epoch to stop after.  [default: {DEFAULT_EPOCHS}]")
@click.option("--steps-per-epoch", type=COUNT, help="Where to end an epoch, for endless data.")
@click.option("--batch-size", type=COUNT, help=f"A ready-made Dataset keeps its own.  [default: {DEFAULT_BATCH_SIZE}]")
@click.option("--lr", type=POSITIVE, help="The learning rate.  [default: 0.02, or what suits clipping and noise]")
@click.option("--momentum", type=Number(min=0, max=1, max_open=True), help="SGD's momentum.  [default: 0.9]")
@click.option("--clip-norm", type=POSITIVE, help="Clip each example's gradient to this length, then take the mean.")
@click.option("--microbatches", type=COUNT, help="Clip this many groups of examples per batch instead.")
@click.option("--method", type=click.Choice(METHODS), help="How per-example gradients are found.  [default: auto]")
@click.option("--noise-multiplier", type=POSITIVE, help="Train privately, with noise of this many clip norms.")
@click.option("--epsilon", type=POSITIVE, help="Train privately within this budget; alone, it chooses the noise.")
@click.option(
    "--delta",
    type=Number(0, 1, min_open=True, max_open=True),
    help="Epsilon's delta.  [default: a tenth of 1 / examples, at most 1e-5]",
)
@click.option("--privacy-unit", metavar="COLUMN", help="Protect all rows with one value there, as of a person; or row.")
@click.option("--public-statistics", is_flag=True, default=None, help="The model's layers were adapted to public data.")
@click.option("--devices", type=click.IntRange(1, _MAX_DEVICES), help="Split each batch over this many GPUs.")
@click.option("--seed", type=click.IntRange(0, 2**32 - 1), help="Seeds weights, dropout and order, but never noise.")
@click.option("-o", "--output", type=click.Path(file_okay=False), help="A folder for checkpoints and the final model.")
@click.option(
    "--resume", is_flag=True, help="Continue the run in --output, with its flags and --set unless others are given."
)
@service_options
@json_option
@guarded
@_gathering_flags
def command(
    target: str,
    script_args: tuple[str, ...],
    settings: dict[str, object],
    output: str | None,
    resume: bool,
    service: str | None,
    workers: int | None,
    json_path: str | None,
    flags: Settings,
) -> None:
    """Train a model, with per-example clipping or differential privacy if asked.

    \b
    dsource train demo --model lenet5 --clip-norm 1 --output run
    dsource train demo --output run --resume --epochs 10
    dsource train visits.csv --epsilon 3 --privacy-unit patient --output private
    """
    if resume and output is None:
        raise DsourceError("--resume needs the run's folder. Add --output FOLDER.")
    folder = None
    if output:
        folder = RunFolder(output, resume=resume)
    if folder and folder.settings:
        flags = flags.continuing(folder.settings)
    flags.check()
    data = RunData.given(target, settings, script_args)
    if folder:
        data = data.continuing(folder.data)
    flags = dataclasses.replace(flags, model=resolve_model_name(flags.model))
    if flags.is_private and (service or workers):
        raise DsourceError(NOT_PRIVATE)
    json_file = Path(json_path or "").absolute()  # A script may change the working folder.
    claim_outputs([output, json_path], inputs=[target])
    # This is real training, so a pipeline's own files are written. A script still changes none.
    current_guard().only_looks = False
    if output:
        current_guard().allow_folder(Path(output).resolve())
    if folder and folder.last:
        say(f"Resuming after epoch {folder.last.epoch}.")
    elif resume:
        say("No checkpoint yet: starting at epoch 1.")

    def load_model_or_loss(reference: str) -> object:
        if reference == flags.loss:
            return load_object(reference)
        return load_model_object(reference)

    def load() -> Target:
        loaded = load_target(target, data.settings, data.script_args)
        if flags.model in (None, *REFERENCE_NETWORKS) and not flags.is_private and not resume:
            say_if_stretched(loaded.source)
        return loaded

    with serving(service, workers) as serve:
        require_backend("dsource train")
        from dsource.models.training.launch import run

        result = run(
            flags, folder, named_data=data, load_target=load, load_object=load_model_or_loss, say=say, serve=serve
        )
    if result.privacy and folder and json_path != "-" and folder.path in json_file.parents:
        result = result.publishable()
    deliver_text(result, json_path)
