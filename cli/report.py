"""dsource report"""

import click

from dsource.cli.options import html_option
from dsource.cli.running import guarded


@click.command()
@click.argument("file")
@html_option
@guarded
def command(file: str, html_path: str | None) -> None:
    """Show a result that profile, tune, check or compare saved with --json. It needs no TensorFlow."""
    from dsource.cli.output import deliver, refuse_to_overwrite
    from dsource.profiling.results import load_report

    report = load_report(file)
    refuse_to_overwrite([file], [html_path])
    deliver(report, None, html_path)
