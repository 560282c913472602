"""dsource score"""

import dataclasses
from pathlib import Path

import click

from dsource.cli.model_option import MODEL_HELP, load_model_object, resolve_model_name
from dsource.cli.options import (
    TARGET_HELP,
    Duration,
    OutputFile,
    batch_size_option,
    count_option,
    json_option,
    target_arguments,
)
from dsource.cli.output import claim_outputs, deliver_text, say
from dsource.cli.running import guarded
from dsource.cli.target import Target, load_target
from dsource.errors import DsourceError
from dsource.models.methods import require_backend
from dsource.models.networks import REFERENCE_NETWORKS
from dsource.models.scoring.table import RANKINGS
from dsource.models.training.checkpoints import data_of_run
from dsource.models.training.settings import RunData


@click.command(epilog=TARGET_HELP)
@target_arguments
@click.option(
    "--model",
    help=f"A run's folder from `dsource train`, {MODEL_HELP}  [default: a script's own, or one chosen from the data]",
)
@click.option(
    "--features",
    help="What describes each example when there is no network: dinov2-small (downloads 88 MB once), a folder with "
    "DINOv2's files, a .keras file or file.py:NAME.",
)
@click.option(
    "--checkpoints",
    type=click.Path(exists=True, file_okay=False, resolve_path=True, path_type=Path),
    help="A folder of the model's weights: a run, or .keras and .weights.h5 files.",
)
@click.option(
    "--epochs",
    type=click.IntRange(min=0),
    help="Train a network this long, and score after each epoch.  [default: 5, or 0 if it has been trained]",
)
@click.option("--steps-per-epoch", type=click.IntRange(min=1), help="Where to end an epoch, for endless data.")
@batch_size_option
@click.option("--mode", type=click.Choice(["train", "eval"]), default="train", show_default=True, help="What to score.")
@click.option("--by", type=click.Choice(RANKINGS), default="loss", show_default=True, help="What to rank by.")
@count_option
@click.option(
    "-o", "--output", type=OutputFile(), default="dsource-scores.csv", show_default=True, help="The CSV file."
)
@click.option("--picture", type=OutputFile(), help="A .png, .jpg, .svg or .pdf file.  [default: --output, as .png]")
@click.option("--seed", type=click.IntRange(0, 2**32 - 1), help="Seeds the training.")
@click.option("--timeout", type=Duration(), default="60s", show_default=True, help="The longest to wait for one batch.")
@json_option
@guarded
def command(
    target: str,
    script_args: tuple[str, ...],
    settings: dict[str, object],
    model: str | None,
    features: str | None,
    checkpoints: Path | None,
    epochs: int | None,
    steps_per_epoch: int | None,
    batch_size: int | None,
    mode: str,
    by: str,
    count: int,
    output: str,
    picture: str | None,
    seed: int | None,
    timeout: float,
    json_path: str | None,
) -> None:
    """Rank examples by loss, which finds wrong labels, and by self-influence.

    With no model, each example is predicted from the others, and a better label is suggested where there is one.

    \b
    dsource score photos/
    dsource score photos/ --features dinov2-small
    dsource score demo --model mlp
    dsource train demo --output run && dsource score demo --model run
    """
    if model and model not in REFERENCE_NETWORKS and Path(model).is_dir():
        model = str(Path(model).absolute())
    else:
        model = resolve_model_name(model)
    runs = [Path(folder, "run.json") for folder in (model, checkpoints) if folder]
    claim_outputs([output, json_path], inputs=[target, *runs])
    claim_outputs([picture or Path(output).with_suffix(".png"), json_path], inputs=[target])
    from dsource.models.scoring.launch import run
    from dsource.models.scoring.options import Options
    from dsource.sources import for_inspection

    options = Options(
        model=model,
        features=_resolved_features(features),
        checkpoints=checkpoints,
        epochs=epochs,
        steps_per_epoch=steps_per_epoch,
        batch_size=batch_size,
        mode=mode,
        by=by,
        count=count,
        output=output,
        picture=picture,
        seed=seed,
        timeout=timeout,
    )
    if options.asks_for_network:
        require_backend("dsource score with a network")
    data = RunData.given(target, settings, script_args)
    if options.remembers_data:
        data = data.continuing(data_of_run(options.remembers_data))

    def load() -> Target:
        loaded = load_target(target, data.settings, data.script_args)
        if loaded.model is not None or options.fixes_input_shape:
            return loaded
        return dataclasses.replace(loaded, source=for_inspection(loaded.source))

    deliver_text(run(options, load_target=load, load_object=load_model_object, say=say), json_path)


def _resolved_features(name: str | None) -> str | None:
    """Return the name with a path made absolute, since a script may change the working folder."""
    if name is None:
        return None
    from dsource.models.scoring.pretrained import PRESETS

    if name in PRESETS:
        return name
    if name.endswith(".keras") or Path(name).is_dir():
        return str(Path(name).absolute())
    if ":" not in name:
        presets = ", ".join(PRESETS)
        raise DsourceError(f"Unknown features {name!r}. Give {presets}, a folder, a .keras file or file.py:NAME.")
    return name
