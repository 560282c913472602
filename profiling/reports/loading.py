"""Opening a saved result."""

import json
import os
from pathlib import Path
from typing import Any

import pydantic

from dsource.errors import DsourceError
from dsource.profiling.reports.audit import Audit
from dsource.profiling.reports.comparison import Comparison
from dsource.profiling.reports.document import SCHEMA
from dsource.profiling.reports.profile import Profile
from dsource.profiling.reports.tuning import Tuning

Report = Profile | Tuning | Audit | Comparison
KINDS: dict[str, type[Report]] = {"profile": Profile, "tune": Tuning, "check": Audit, "compare": Comparison}
MAX_BYTES = 32 * 2**20
_HOW_TO_SAVE = "Save one with `dsource profile`, `tune` or `check` and --json FILE."


def load_report(path: str | os.PathLike[str]) -> Report:
    """The result that `profile`, `tune`, `check` or `compare` saved as JSON, in this release or an earlier one."""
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


def _read_json(path: str | os.PathLike[str]) -> Any:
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
        raise DsourceError(f"{path} {_fault(error)}. {_HOW_TO_SAVE}") from None
    except UnicodeDecodeError:
        raise DsourceError(f"{path} is not whole text in UTF-8, UTF-16 or UTF-32. {_HOW_TO_SAVE}") from None
    except (RecursionError, ValueError):
        raise DsourceError(f"{path} holds a value too deep or too long for a result. {_HOW_TO_SAVE}") from None


def _fault(error: json.JSONDecodeError) -> str:
    text = error.doc.strip()
    if not text:
        return "is empty"
    if text.startswith("<"):
        return "is a page, not JSON"
    if text.startswith("{") and text.count("{") > text.count("}"):
        return "is cut off before its end"
    return f"is not JSON: {error.msg} at line {error.lineno}, column {error.colno}"
