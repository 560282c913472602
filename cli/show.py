"""dsource show"""

from pathlib import Path

import click

from dsource.cli import options
from dsource.cli.output import claim_outputs, print_result
from dsource.cli.running import guarded
from dsource.cli.target import load_target


@click.command(epilog=options.TARGET_HELP)
@options.target_arguments
@options.mode_option
@options.batch_size_option
@options.count_option
@click.option(
    "-o",
    "--output",
    type=options.OutputFile(),
    help="Write the grid to this .png, .jpg, .svg or .pdf file. By default it goes to a window, or to a new PNG file.",
)
@options.timeout_option
@guarded
def command(
    target: str,
    script_args: tuple[str, ...],
    settings: dict[str, object],
    mode: str,
    batch_size: int | None,
    count: int,
    output: str | None,
    timeout: float,
) -> None:
    """Draw examples as the model will see them."""
    typed_in = Path.cwd()
    claim_outputs([output], inputs=[target])
    source = load_target(target, settings, script_args, loop_timeout=timeout).source
    # Only now, since a script may choose Matplotlib's backend.
    from dsource.inputs import open_inputs
    from dsource.sources import for_inspection
    from dsource.vis.examples import show_inputs
    from dsource.vis.gallery import default_path

    path = output or default_path(mode, typed_in)
    claim_outputs([path])
    with open_inputs(for_inspection(source, at_own_size=False), mode, batch_size, timeout=timeout) as inputs:
        written = show_inputs(inputs, count=count, path=path)
    if written is not None:
        print_result(f"Wrote {written.absolute()}")
