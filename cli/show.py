"""dsource show"""

from typing import Any

import click

from dsource.cli.options import TARGET_HELP, OutputFile, batch_size_option, mode_option, target_arguments
from dsource.cli.running import guarded, prints_to_stderr


@click.command(epilog=TARGET_HELP)
@target_arguments
@mode_option
@batch_size_option
@click.option("-n", "--count", type=click.IntRange(1, 256), default=16, show_default=True, help="Examples to draw.")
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
    settings: dict[str, Any],
    mode: str,
    batch_size: int | None,
    count: int,
    output: str | None,
) -> None:
    """Draw examples as the model will see them."""
    from dsource.cli.target import load_target

    with prints_to_stderr():
        written = load_target(target, settings, script_args).source.vis_inputs(
            mode, batch_size, count=count, path=output
        )
    if written is not None:
        click.echo(f"Wrote {written.absolute()}")
