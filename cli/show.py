"""dsource show"""

from pathlib import Path

import click

from dsource.cli.options import TARGET_HELP, OutputFile, batch_size_option, count_option, mode_option, target_arguments
from dsource.cli.output import claim_outputs, print_result
from dsource.cli.running import guarded
from dsource.cli.target import load_target


@click.command(epilog=TARGET_HELP)
@target_arguments
@mode_option
@batch_size_option
@count_option
@click.option(
    "-o",
    "--output",
    type=OutputFile(),
    help="Write the grid to this .png, .jpg, .svg or .pdf file. By default it goes to a window, or to a new PNG file.",
)
@guarded
def command(
    target: str,
    script_args: tuple[str, ...],
    settings: dict[str, object],
    mode: str,
    batch_size: int | None,
    count: int,
    output: str | None,
) -> None:
    """Draw examples as the model will see them."""
    typed_in = Path.cwd()
    claim_outputs([output], inputs=[target])
    source = load_target(target, settings, script_args).source
    # Only now, since a script may choose Matplotlib's backend.
    from dsource.vis.gallery import default_path

    path = output or default_path(mode, typed_in)
    claim_outputs([path])
    written = source.vis_inputs(mode, batch_size, count=count, path=path)
    if written is not None:
        print_result(f"Wrote {written.absolute()}")
