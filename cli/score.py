"""dsource score"""

import functools
from pathlib import Path
from typing import Any

import click

from dsource.cli.model_option import MODEL_HELP, check_model_name
from dsource.cli.options import TARGET_HELP, OutputFile, batch_size_option, json_option, target_arguments
from dsource.cli.running import guarded, prints_to_stderr
from dsource.cli.target import load_object, load_target
from dsource.files import write_text
from dsource.models.methods import require_tensorflow
from dsource.models.scoring.table import RANKINGS


@click.command(epilog=TARGET_HELP)
@target_arguments
@click.option("--model", help=f"A run's folder from `dsource train`, {MODEL_HELP}  [default: a script's own, or mlp]")
@click.option(
    "--checkpoints",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    help="A folder of the model's weights: a run, or .keras and .weights.h5 files.",
)
@click.option(
    "--epochs",
    type=click.IntRange(min=0),
    help="Train this long, and score after each epoch.  [default: 5, or 0 if the model's optimizer has taken steps]",
)
@click.option("--steps-per-epoch", type=click.IntRange(min=1), help="Where to end an epoch, for endless data.")
@batch_size_option
@click.option("--mode", type=click.Choice(["train", "eval"]), default="train", show_default=True, help="What to score.")
@click.option("--by", type=click.Choice(RANKINGS), default="loss", show_default=True, help="What to rank by.")
@click.option("-n", "--count", type=click.IntRange(1, 256), default=16, show_default=True, help="Examples to draw.")
@click.option(
    "-o", "--output", type=OutputFile(), default="dsource-scores.csv", show_default=True, help="The CSV file."
)
@click.option("--picture", type=OutputFile(), help="A .png, .jpg, .svg or .pdf file.  [default: --output, as .png]")
@click.option("--seed", type=click.IntRange(0, 2**32 - 1), help="Seeds the training.")
@json_option
@guarded
def command(
    target: str, script_args: tuple[str, ...], settings: dict[str, Any], json_path: str | None, **flags: Any
) -> None:
    """Rank examples by loss, which finds wrong labels, and by self-influence.

    \b
    dsource score demo --model mlp
    dsource train demo --output run && dsource score demo --model run
    """
    if flags["model"] is not None and not Path(flags["model"]).is_dir():
        check_model_name(flags["model"])
    with prints_to_stderr():
        require_tensorflow("dsource score")
        from dsource.models.scoring.launch import Options, run

        load = functools.partial(load_target, target, settings, script_args)
        say = functools.partial(click.echo, err=True)
        result = run(Options(**flags), load_target=load, load_object=load_object, say=say)
    click.echo(result.to_json() if json_path == "-" else result.to_text())
    if json_path not in (None, "-"):
        write_text(json_path, result.to_json() + "\n")
