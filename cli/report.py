"""dsource report"""

import click

from dsource.cli.options import html_option
from dsource.cli.output import claim_outputs, deliver
from dsource.cli.running import guarded


@click.command()
@click.argument("file")
@html_option
@guarded
def command(file: str, html_path: str | None) -> None:
    """Show a result that profile, tune, check or compare saved with --json. It needs no TensorFlow."""
    from dsource.profiling.results import load_report

    report = load_report(file)
    claim_outputs([html_path], inputs=[file])
    deliver(report, None, html_path)
