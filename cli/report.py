"""dsource report"""

import click

from dsource.cli.options import html_option, json_option
from dsource.cli.output import claim_outputs, deliver
from dsource.cli.running import guarded


@click.command()
@click.argument("files", nargs=-1, required=True)
@json_option
@html_option
@guarded
def command(files: tuple[str, ...], json_path: str | None, html_path: str | None) -> None:
    """Show a result that profile, tune, check or compare saved with --json. It needs no TensorFlow.

    The profiles of a job's ranks are merged into one, which names the slow rank.
    """
    from dsource.profiling.merging import merge_ranks
    from dsource.profiling.results import load_profile, load_report

    report = merge_ranks([load_profile(file) for file in files]) if files[1:] else load_report(files[0])
    claim_outputs([json_path, html_path], inputs=files)
    deliver(report, json_path, html_path)
