"""Delivering a result: to the terminal, as JSON, as a page."""

import io
import sys
from pathlib import Path

import click
from rich.console import Console

from dsource.errors import DsourceError
from dsource.files import write_text
from dsource.profiling.results import Report


def deliver(result: Report, json_path: str | None, html_path: str | None = None) -> None:
    # Files first, and the terminal in any case: a closed pipe or a full disk then loses only its own copy.
    try:
        if json_path and json_path != "-":
            write_text(json_path, result.to_json() + "\n")
        if html_path:
            write_text(html_path, result.to_html())
    finally:
        if json_path == "-":
            click.echo(result.to_json())
        else:
            # A redirected stream on Windows, or an ASCII locale, lacks some characters.
            if isinstance(sys.stdout, io.TextIOWrapper):
                sys.stdout.reconfigure(errors="backslashreplace")
            Console(highlight=False).print(result)


def refuse_to_overwrite(inputs: list[str], outputs: list[str | None]) -> None:
    for output in filter(None, outputs):
        if Path(output).exists() and any(map(Path(output).samefile, inputs)):
            raise DsourceError(f"Writing to {output} would replace the result that is being read. Give another name.")
