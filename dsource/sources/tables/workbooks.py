"""Excel and OpenDocument workbooks. A sheet is written out as CSV, and then read by the same rules."""

import contextlib
import csv
import functools
import io
import math
import re
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from dsource.errors import DsourceError
from dsource.sources import names
from dsource.sources.listing import suffix_of
from dsource.sources.preparation import check_memory
from dsource.sources.summary import Summary

WORKBOOK_SUFFIXES = ("xlsx", "xlsm", "xlsb", "xls", "ods")
_CELL_BYTES = 32


def split_sheets(path: Path) -> dict[str, str]:
    """Return the sheet of each split, if a training sheet and another are named as splits."""
    with _opened(path) as workbook:
        named = [name for name in _visible_sheets(workbook) if names.split_in(name)]
    sheets = {str(names.split_in(name)): name for name in named}
    return names.train_first(sheets) if "train" in sheets and len(sheets) == len(named) > 1 else {}


def sheet_as_csv(path: Path, asked: str | None, summary: Summary, most_rows: int | None) -> bytes:
    """Return the sheet that is `asked` for, or else the only one with a table. Formulas give their saved results."""
    with _opened(path) as workbook:
        load = functools.partial(workbook.get_sheet_by_name, load_merged_cells=suffix_of(path.name) != "ods")
        if asked is not None:
            sheet = load(names.asked_keys([asked], workbook.sheet_names, str(path))[0])
        else:
            sheet = _only_table(path, list(map(load, _visible_sheets(workbook))), summary)
        check_memory(_CELL_BYTES * math.prod(sheet.end or [0]), path)
        rows = sheet.to_python(skip_empty_area=False, nrows=most_rows)
        # A value that is merged down a column holds for each of its rows.
        for (top, left), (bottom, _) in sheet.merged_cell_ranges or ():
            for row in rows[top + 1 : bottom + 1]:
                row[left : left + 1] = rows[top][left : left + 1]
        first_column = (sheet.start or (0, 0))[1]
    text = io.StringIO()
    csv.writer(text).writerows(map(_as_text, row[first_column:]) for row in rows)
    return text.getvalue().encode()


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[Any]:
    from python_calamine import CalamineError, CalamineWorkbook

    try:
        if zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:
                check_memory(sum(member.file_size for member in archive.infolist()), path)
        with path.open("rb") as file:
            yield CalamineWorkbook.from_filelike(file)
    except (CalamineError, OSError, zipfile.BadZipFile) as error:
        raise DsourceError(
            f"{path} is broken, has a password or is no workbook ({str(error)[:200]}). Save it again, as .xlsx or CSV."
        ) from None


def _visible_sheets(workbook: Any) -> list[str]:
    from python_calamine import SheetTypeEnum, SheetVisibleEnum

    usual = SheetTypeEnum.WorkSheet, SheetVisibleEnum.Visible
    return [sheet.name for sheet in workbook.sheets_metadata if (sheet.typ, sheet.visible) == usual]


def _only_table(path: Path, sheets: list[Any], summary: Summary) -> Any:
    filled = [sheet for sheet in sheets if sheet.height]
    tables = [sheet for sheet in filled if sheet.width > 1 and sheet.height > 1] or filled
    tables = [sheet for sheet in tables if not names.is_aside(sheet.name)] or tables
    if not tables:
        raise DsourceError(f"{path} is empty. Export it again.")
    if len(tables) > 1:
        raise DsourceError(
            f"{path} has several sheets: {names.listed([sheet.name for sheet in tables])}. Choose one, as in "
            f"--set sheet={tables[0].name!r}."
        )
    others = [sheet.name for sheet in filled if sheet is not tables[0]]
    if others:
        summary.leave_out(f"the sheet {names.listed(others, 5)} of {path.name}", warn=False)
    return tables[0]


def _as_text(cell: Any) -> str:
    if hasattr(cell, "total_seconds"):
        cell = cell.total_seconds()
    if not isinstance(cell, float):
        return str(cell)
    # A stored 1.234 is never a thousand and more, as it may be in a text file.
    return re.sub(r"^(-?\d{1,3}\.\d{3})$", r"\g<1>0", repr(cell).removesuffix(".0"))
