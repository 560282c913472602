"""dsource train"""

import dataclasses
import functools
import math
from typing import Any

import click

from dsource.cli.model_option import MODEL_HELP, check_model_name
from dsource.cli.options import TARGET_HELP, json_option, target_arguments
from dsource.cli.running import guarded, prints_to_stderr
from dsource.cli.service_option import service_options, serving
from dsource.cli.target import load_object, load_target
from dsource.errors import DsourceError
from dsource.files import write_text
from dsource.models.methods import METHODS, require_tensorflow
from dsource.models.training.checkpoints import RunFolder
from dsource.models.training.settings import DEFAULT_BATCH_SIZE, DEFAULT_EPOCHS, Settings
from dsource.service.source import NOT_PRIVATE

_MAX_DEVICES = 64
say = functools.partial(click.echo, err=True)


class Number(click.FloatRange):
    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> float:
        number = super().convert(value, param, ctx)
        return number if math.isfinite(number) else self.fail(f"{value} is not a finite number.", param, ctx)


def _widths(ctx: click.Context, param: click.Parameter, text: str | None) -> tuple[int, ...] | None:
    if text is None:
        return None
    return tuple(COUNT(word, param, ctx) for word in text.replace(",", " ").split())


COUNT, POSITIVE = click.IntRange(min=1), Number(min=0, min_open=True)


@click.command(epilog=TARGET_HELP)
@target_arguments
@click.option("--model", help=f"{MODEL_HELP}  [default: a script's own, or mlp]")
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
@click.option("--delta", type=Number(0, 1, min_open=True, max_open=True), help="Epsilon's delta.  [default: 1e-5]")
@click.option("--devices", type=click.IntRange(1, _MAX_DEVICES), help="Split each batch over this many GPUs.")
@click.option("--seed", type=click.IntRange(0, 2**32 - 1), help="Seeds weights, dropout and order, but never noise.")
@click.option("-o", "--output", type=click.Path(file_okay=False), help="A folder for checkpoints and the final model.")
@click.option("--resume", is_flag=True, help="Continue the run in --output, with its flags unless others are given.")
@service_options
@json_option
@guarded
def command(
    target: str,
    script_args: tuple[str, ...],
    settings: dict[str, Any],
    output: str | None,
    resume: bool,
    service: str | None,
    workers: int | None,
    json_path: str | None,
    **flags: Any,
) -> None:
    """Train a model, with per-example clipping or differential privacy if asked.

    \b
    dsource train demo --model lenet5 --clip-norm 1 --output run
    dsource train demo --output run --resume --epochs 10
    """
    if resume and output is None:
        raise DsourceError("--resume needs the run's folder. Add --output FOLDER.")
    folder = RunFolder(output, resume=resume) if output else None
    chosen = Settings(**flags).continuing(folder.settings) if folder and folder.settings else Settings(**flags)
    chosen.check()
    if chosen.is_private and (service or workers):
        raise DsourceError(NOT_PRIVATE)
    if chosen.model is not None:
        check_model_name(chosen.model)
    if folder and resume:
        say(f"Resuming after epoch {folder.last.epoch}." if folder.last else "No checkpoint yet: starting at epoch 1.")

    with prints_to_stderr(), serving(service, workers) as serve:
        require_tensorflow("dsource train")
        from dsource.models.training.launch import run

        def load() -> Any:
            loaded = load_target(target, settings, script_args)
            return dataclasses.replace(loaded, source=serve(loaded.source, "train"))

        result = run(chosen, folder, load_target=load, load_object=load_object, say=say)
    click.echo(result.to_json() if json_path == "-" else result.to_text())
    if json_path not in (None, "-"):
        write_text(json_path, result.to_json() + "\n")
