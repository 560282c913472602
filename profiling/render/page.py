"""A result as HTML that needs no network and no script."""

import functools

import jinja2
from markupsafe import Markup

from dsource.explain import printable
from dsource.profiling.render import account, audit, charts, comparison, profile, tuning
from dsource.profiling.render.text import counted, location
from dsource.profiling.reports.record import Record
from dsource.units import format_ms


def render_page(report: Record) -> str:
    return _environment().get_template("page.html").render(report=report)


def render_fragment(report: Record) -> str:
    """Return one element for a notebook, whose styles apply to nothing outside it."""
    return _environment().get_template("fragment.html").render(report=report)


@functools.cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("dsource.profiling.render"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=_printable,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(
        ms=_milliseconds,
        count=_number,
        counted=counted,
        percent="{:.0%}".format,
        times=lambda gain: f"{_number(gain)}×",
        extent=_css_length,
    )
    environment.globals.update(
        CAUSES=profile.CAUSES,
        WASTES=profile.WASTES,
        accounting=account,
        arrange=charts.arrange,
        comparing=comparison,
        describe_reading=audit.describe_reading,
        headline=profile.headline,
        histogram=charts.histogram,
        location=location,
        tuning=tuning,
    )
    return environment


def _milliseconds(value: float | None) -> str:
    return "–" if value is None else format_ms(value)


def _number(value: float | None) -> str:
    if value is None:
        return "–"
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def _css_length(value: float | None, whole: float = 1) -> str:
    if not value or not whole:
        return "0.0%"
    return f"{min(1, max(0, value / whole)):.1%}"


def _printable(value: object) -> object:
    """Spell out control characters, which could reorder or hide the text around them."""
    if isinstance(value, Markup) or not isinstance(value, str):
        return value
    return printable(value, keep="\n")
