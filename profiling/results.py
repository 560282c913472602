"""The results that users get: the records of `reports`, with the methods that show, save and open them."""

import dataclasses
import io
import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import pydantic
from rich.console import Console, RenderableType

from dsource.errors import DsourceError
from dsource.files import write_text
from dsource.profiling.render.audit import render_audit
from dsource.profiling.render.comparison import render_comparison
from dsource.profiling.render.page import render_fragment, render_page
from dsource.profiling.render.profile import render_profile
from dsource.profiling.render.tuning import render_tuning
from dsource.profiling.reports.audit import AuditRecord
from dsource.profiling.reports.comparison import ComparisonRecord
from dsource.profiling.reports.profile import ProfileRecord
from dsource.profiling.reports.record import SCHEMA, Record
from dsource.profiling.reports.tuning import TuningRecord


class Result(Record):
    """A record that shows itself as a page, in a notebook and, through `__rich__`, on a Rich console."""

    def with_pictures(self, data: object, *, batch_size: int | None = None) -> Self:
        """Return a copy with a few examples of `data` for the page. If they cannot be drawn, the page says why."""
        from dsource.profiling.pictures import draw_examples

        picture = draw_examples(data, getattr(self, "mode", "train"), batch_size)
        return dataclasses.replace(self, pictures=(picture,))

    def to_html(self) -> str:
        """Return one self-contained page."""
        return render_page(self)

    def _repr_html_(self) -> str:
        return render_fragment(self)

    def _repr_mimebundle_(self, **_: object) -> dict[str, str]:
        """Return the terminal's text, for an IPython that shows no page."""
        text = io.StringIO()
        Console(file=text, width=120, highlight=False, force_jupyter=False, force_terminal=False).print(self)
        return {"text/plain": text.getvalue()}

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the result as JSON, or as a page if the name ends in .html."""
        if Path(path).suffix.lower() in (".html", ".htm"):
            write_text(path, self.to_html())
        else:
            write_text(path, self.to_json() + "\n")


@dataclass(frozen=True, kw_only=True)
class Profile(ProfileRecord, Result):
    def __rich__(self) -> RenderableType:
        return render_profile(self)


@dataclass(frozen=True, kw_only=True)
class Tuning(TuningRecord, Result):
    profile: Profile | None = None  # so that `from_dict` builds a result here too, not a bare record

    def __rich__(self) -> RenderableType:
        return render_tuning(self)


@dataclass(frozen=True, kw_only=True)
class Audit(AuditRecord, Result):
    def __rich__(self) -> RenderableType:
        return render_audit(self)


@dataclass(frozen=True, kw_only=True)
class Comparison(ComparisonRecord, Result):
    def __rich__(self) -> RenderableType:
        return render_comparison(self)


Report = Profile | Tuning | Audit | Comparison
KINDS: dict[str, type[Report]] = {"profile": Profile, "tune": Tuning, "check": Audit, "compare": Comparison}
MAX_BYTES = 32 * 2**20
_HOW_TO_SAVE = "Save one with `dsource profile`, `tune` or `check` and --json FILE."


def load_report(path: str | os.PathLike[str]) -> Report:
    """Open a result that `profile`, `tune`, `check` or `compare` saved as JSON, in this release or an earlier one."""
    fields = _read_json(path)
    if not isinstance(fields, dict) or not isinstance(fields.get("schema"), int | float):
        raise DsourceError(f'{path} is JSON, but not a result of dsource: it has no "schema" number. {_HOW_TO_SAVE}')
    if fields["schema"] > SCHEMA:
        raise DsourceError(
            f"{path} has schema {fields['schema']}, and this dsource reads up to {SCHEMA}. Upgrade dsource."
        )
    kind = fields.get("kind")
    if not isinstance(kind, str) or kind not in KINDS:
        found = f"is of the kind {kind!r:.40}" if kind else 'has no "kind"'
        raise DsourceError(f"{path} {found}, and only {', '.join(KINDS)} have reports. {_HOW_TO_SAVE}")
    try:
        return KINDS[kind].from_dict(fields)
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        place = ".".join(map(str, first["loc"]))
        raise DsourceError(f"{path} is damaged at {place}: {first['msg']}. Run `dsource {kind}` again.") from None


def load_profile(path: str | os.PathLike[str]) -> Profile:
    report = load_report(path)
    if not isinstance(report, Profile):
        raise DsourceError(
            f"{path} is a result of `{report.kind}`, not a profile. Save one with `dsource profile --json FILE`."
        )
    return report


def _read_json(path: str | os.PathLike[str]) -> object:
    try:
        with Path(path).open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise DsourceError(f"Cannot read {path}: {error.strerror}. Give a file that --json wrote.") from None
    if len(content) > MAX_BYTES:
        raise DsourceError(f"{path} is over {MAX_BYTES >> 20} MiB, the limit for a saved result. {_HOW_TO_SAVE}")
    try:
        return json.loads(content)
    except json.JSONDecodeError as error:
        raise DsourceError(f"{path} {_why_not_json(error)}. {_HOW_TO_SAVE}") from None
    except UnicodeDecodeError:
        raise DsourceError(f"{path} is not whole text in UTF-8, UTF-16 or UTF-32. {_HOW_TO_SAVE}") from None
    except (RecursionError, ValueError):
        raise DsourceError(f"{path} holds a value too deep or too long for a result. {_HOW_TO_SAVE}") from None


def _why_not_json(error: json.JSONDecodeError) -> str:
    text = error.doc.strip()
    if not text:
        return "is empty"
    if text.startswith("<"):
        return "is a page, not JSON"
    if text.startswith("{") and text.count("{") > text.count("}"):
        return "is cut off before its end"
    return f"is not JSON: {error.msg} at line {error.lineno}, column {error.colno}"
