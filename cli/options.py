"""Arguments and options that several commands share."""

import ast
import functools
import os
from collections.abc import Callable
from pathlib import Path

import click

from dsource.cli.scripts.loading import MODULE_PREFIX
from dsource.errors import DsourceError
from dsource.files import for_real
from dsource.launchers import job_member
from dsource.units import to_seconds

_RANK = "{rank}"
TARGET_HELP = """\b
TARGET is one of:
  demo                          digits that dsource draws itself
  tfds:NAME[/CONFIG][:VERSION]  a tensorflow-datasets data set
  PATH                          a table, arrays, records, or a folder of pictures, texts or sounds
  train.py [-- ARGS]            a script that trains; -m MODULE runs a module likewise
  train.ipynb [-- ARGS]         a notebook that trains; train.ipynb:NAME works too
  file.py:NAME [-- ARGS]        a DataSource, Dataset or PyDataset, or a function that returns one
  module:NAME [-- ARGS]         the same, in a module
"""


class Duration(click.ParamType):
    name = "duration"

    def convert(self, value: str | float, param: click.Parameter | None, ctx: click.Context | None) -> float:
        try:
            return to_seconds(value)
        except DsourceError as error:
            self.fail(str(error), param, ctx)


class OutputFile(click.Path):
    """A file to write, whose folder is checked now and not after minutes of work."""

    def __init__(self, allow_dash: bool = False) -> None:
        super().__init__(dir_okay=False, writable=True, allow_dash=allow_dash)

    def convert(self, value: str | os.PathLike[str], param: click.Parameter | None, ctx: click.Context | None) -> str:
        path = str(super().convert(value, param, ctx))
        if path == "-" and self.allow_dash:
            return path
        member = job_member()
        if _RANK in path:
            path = path.replace(_RANK, str(member.rank if member else 0))
            for_real(functools.partial(Path(path).parent.mkdir, parents=True, exist_ok=True))
        elif member:
            self.fail(f"all {member.ranks} ranks would write {path}. Put {_RANK} into its name.", param, ctx)
        if not Path(path).resolve().parent.is_dir():
            self.fail(f"the folder {Path(path).parent} does not exist. Create it first.", param, ctx)
        # Absolute, because a user's script may change the working directory.
        return str(Path(path).absolute())


def _parse_settings(ctx: click.Context, param: click.Parameter, pairs: tuple[str, ...]) -> dict[str, object]:
    settings = {}
    for pair in pairs:
        key, equals, text = pair.partition("=")
        if not equals or not key.isidentifier():
            raise click.BadParameter(f"{pair!r} is not KEY=VALUE, such as image_size=32,32.")
        try:
            settings[key] = ast.literal_eval({"true": "True", "false": "False"}.get(text, text))
        except (ValueError, SyntaxError):
            settings[key] = text
    return settings


def target_words(target: str, settings: dict[str, object], script_args: tuple[str, ...]) -> tuple[str, ...]:
    """Return the words that give this command the same target, with its options and its own arguments."""
    words = target.split(maxsplit=1) if target.startswith(MODULE_PREFIX) else [target]
    for key, value in settings.items():
        words += ["--set", f"{key}={value!r}"]
    if script_args:
        words += ["--", *script_args]
    return tuple(words)


def target_arguments(command: Callable[..., None]) -> Callable[..., None]:
    """Add the parameters `target`, `script_args` and `settings`, which `load_target` takes."""

    @functools.wraps(command)
    def with_target(module: str | None, target: str | None, script_args: tuple[str, ...], **options: object) -> None:
        if module:
            first = () if target is None else (target,)
            target, script_args = MODULE_PREFIX + module, (*first, *script_args)
        if target is None:
            raise click.UsageError("Missing argument 'TARGET'. Give one, or -m MODULE.")
        command(target=target, script_args=script_args, **options)

    decorated: Callable[..., None] = with_target
    for add in (
        click.option(
            "-m", "module", metavar="MODULE", help="In place of a TARGET, a module to run as `python -m` does."
        ),
        click.option(
            "--set",
            "settings",
            multiple=True,
            metavar="KEY=VALUE",
            callback=_parse_settings,
            help="An argument for the source or function: a Python literal, or else text. Repeatable.",
        ),
        click.argument("script_args", nargs=-1, metavar="[-- ARGS]"),
        click.argument("target", required=False, metavar="TARGET"),
    ):
        decorated = add(decorated)
    return decorated


mode_option = click.option(
    "--mode", type=click.Choice(["train", "eval", "infer"]), default="train", show_default=True, help="The split."
)
batch_size_option = click.option(
    "--batch-size", type=click.IntRange(min=1), help="Examples per batch. A ready-made Dataset keeps its own batches."
)
step_time_option = click.option(
    "--step-time", type=Duration(), help="Stand in for an accelerator by waiting, such as 12ms."
)
count_option = click.option(
    "-n", "--count", type=click.IntRange(1, 256), default=16, show_default=True, help="Examples to draw."
)
timeout_option = click.option(
    "--timeout", type=Duration(), default="60s", show_default=True, help="The longest to wait for one batch."
)
json_option = click.option(
    "--json",
    "json_path",
    type=OutputFile(allow_dash=True),
    help="Save the result as JSON; - writes it, and nothing else, to standard output.",
)
html_option = click.option("--html", "html_path", type=OutputFile(), help="Write a self-contained page.")
