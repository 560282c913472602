"""Delivering a result: to the terminal, as JSON, or both."""

from collections.abc import Callable
from typing import TypeVar

import click
from rich.console import Console, RenderableType

from dsource.profiling.reports.document import Document

Result = TypeVar("Result", bound=Document)


def deliver(result: Result, render: Callable[[Result], RenderableType], json_path: str | None) -> None:
    if json_path == "-":
        click.echo(result.to_json())
        return
    Console(highlight=False).print(render(result))
    if json_path:
        result.save(json_path)
