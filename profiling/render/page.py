"""A result as HTML that needs no network and no script."""

import functools
from typing import Any

import jinja2
from markupsafe import Markup

from dsource.durations import format_ms
from dsource.explain import printable
from dsource.profiling.render import comparison_terminal, tuning_terminal
from dsource.profiling.render.audit_terminal import describe_reading
from dsource.profiling.render.diagram import arrange
from dsource.profiling.render.histogram import histogram
from dsource.profiling.render.text import location
from dsource.profiling.render.verdict import CAUSES, headline
from dsource.profiling.reports.document import Document


def render_page(report: Document) -> str:
    return _environment().get_template("page.html").render(report=report)


def render_fragment(report: Document) -> str:
    """For a notebook: one element, whose styles apply to nothing outside it."""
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
        ms=lambda value: "–" if value is None else format_ms(value),
        count=lambda value: "–" if value is None else f"{value:,.0f}" if value >= 100 else f"{value:.3g}",
        percent=lambda value: f"{value:.0%}",
        times=lambda value: f"{value:,.0f}×" if value >= 100 else f"{value:.3g}×",
        extent=_extent,
    )
    environment.globals.update(
        CAUSES=CAUSES,
        arrange=arrange,
        comparing=comparison_terminal,
        describe_reading=describe_reading,
        headline=headline,
        histogram=histogram,
        location=location,
        tuning_headline=tuning_terminal.headline,
    )
    return environment


def _extent(value: float | None, whole: float = 1) -> str:
    """A length for CSS."""
    return f"{min(1, max(0, (value or 0) / whole)) if whole else 0:.1%}"


def _printable(value: Any) -> Any:
    """Spell out control characters, which could reorder or hide the text around them."""
    if isinstance(value, Markup) or not isinstance(value, str):
        return value
    return printable(value, keep="\n")
