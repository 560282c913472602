"""dsource compare"""

import math
from typing import Any

import click

from dsource.cli.options import html_option, json_option
from dsource.cli.running import guarded


class Slowdown(click.ParamType):
    name = "limit"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> float:
        text = str(value).strip().lower()
        unit = text[-1:] if text.endswith(("%", "x", "×")) else ""
        try:
            number = float(text.removesuffix(unit))
        except ValueError:
            number = math.nan
        limit = number / 100 if unit == "%" else round(number - 1, 9) if unit else number
        if not 0 <= limit < math.inf:
            self.fail(f"{value!r} is not a slowdown. Write it like 10%, 0.1 or 1.1x.", param, ctx)
        if not unit and limit >= 1:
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
    from dsource.cli.output import deliver, refuse_to_overwrite
    from dsource.profiling.comparing import compare
    from dsource.profiling.results import load_profile

    profiles = load_profile(before), load_profile(after)
    refuse_to_overwrite([before, after], [json_path, html_path])
    comparison = compare(*profiles, max_slowdown=max_slowdown)
    deliver(comparison, json_path, html_path)
    if comparison.too_slow:
        raise click.exceptions.Exit(1)
