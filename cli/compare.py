"""dsource compare"""

import math

import click

from dsource.cli.options import html_option, json_option
from dsource.cli.output import claim_outputs, deliver
from dsource.cli.running import guarded


class Slowdown(click.ParamType):
    name = "limit"

    def convert(self, value: object, param: click.Parameter | None, ctx: click.Context | None) -> float:
        text = str(value).strip().lower()
        has_unit = text.endswith(("%", "x", "×"))
        try:
            if not has_unit:
                limit = float(text)
            elif text.endswith("%"):
                limit = float(text[:-1]) / 100
            else:
                limit = round(float(text[:-1]) - 1, 9)
        except ValueError:
            limit = math.nan
        if not 0 <= limit < math.inf:
            self.fail(f"{value!r} is not a slowdown. Write it like 10%, 0.1 or 1.1x.", param, ctx)
        if not has_unit and limit >= 1:
            click.echo(f"Note: --max-slowdown {text} allows {limit:,.0%}. You may mean {text}% or {text}x.", err=True)
        return limit


@click.command()
@click.argument("before")
@click.argument("after")
@click.option("--max-slowdown", type=Slowdown(), help="Exit with 1 if AFTER is slower by more: 10%, 0.1 or 1.1x.")
@json_option
@html_option
@guarded
def command(before: str, after: str, max_slowdown: float | None, json_path: str | None, html_path: str | None) -> None:
    """Show what changed between two profiles that --json saved."""
    from dsource.profiling.comparing import compare
    from dsource.profiling.results import load_profile

    profiles = load_profile(before), load_profile(after)
    claim_outputs([json_path, html_path], inputs=[before, after])
    comparison = compare(*profiles, max_slowdown=max_slowdown)
    deliver(comparison, json_path, html_path)
    if comparison.too_slow:
        raise click.exceptions.Exit(1)
