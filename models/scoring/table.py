"""Every example's scores, their CSV file, and what the command reports of them."""

import csv
import dataclasses
import json
import os
import re
from collections.abc import Iterator, Sequence

import numpy as np

from dsource.explain import printable
from dsource.files import atomic_path

RANKINGS = ("loss", "self-influence")
_ROWS_IN_TEXT = 10
_CAPTION_CHARACTERS = 22  # what fits on a line under a picture
_FORMULA = re.compile(r"\s*[=+\-@＝＋－＠]|[\t\r\n]")  # noqa: RUF001
_NUMBER_OR_DATE = re.compile(r"(?i)\s*(true|false|[.$(]?\d[\d\s.,:/%e+)-]*)\s*")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Row:
    rank: int
    index: int
    name: str | None
    label: str | int | None
    predicted: str | int | None  # at the last checkpoint; this and the label are None unless there is one class
    loss: float | None  # None if it is not finite
    self_influence: float | None

    def caption(self, by: str) -> list[str]:
        name = _as_text(self.name or f"example {self.index}")
        if len(name) > _CAPTION_CHARACTERS:
            name = "…" + name[1 - _CAPTION_CHARACTERS :]
        lines = [f"#{self.rank} {by} {_as_text(getattr(self, by.replace('-', '_')))}", name]
        if self.predicted is not None:
            lines.insert(0, f"predicted: {_as_text(self.predicted)}")
        return lines


@dataclasses.dataclass(frozen=True)
class Scores:
    """Means over the checkpoints, by example index."""

    loss: np.ndarray
    self_influence: np.ndarray
    classes: np.ndarray | None = None  # of shape (examples, 2): the label and the prediction
    names: Sequence[str] | None = None
    class_names: Sequence[str] | None = None

    def rows(self, by: str) -> Iterator[Row]:
        for rank, index in enumerate(highest_first(getattr(self, by.replace("-", "_"))).tolist(), 1):
            label = predicted = None
            if self.classes is not None:
                label, predicted = map(self._class_name, self.classes[index].tolist())
            yield Row(
                rank=rank,
                index=index,
                name=None if self.names is None else _text(self.names[index]),
                label=label,
                predicted=predicted,
                loss=_finite(self.loss[index]),
                self_influence=_finite(self.self_influence[index]),
            )

    def write_csv(self, path: str | os.PathLike[str], by: str) -> None:
        absent = {"name": self.names is None, "label": self.classes is None, "predicted": self.classes is None}
        columns = [field.name for field in dataclasses.fields(Row) if not absent.get(field.name)]
        # Without a byte-order mark, Excel reads UTF-8 as the local code page.
        encoding = "utf-8"
        for names in (self.names, self.class_names):
            if names is not None and not all(_text(name).isascii() for name in names):
                encoding = "utf-8-sig"
        with atomic_path(path) as draft, draft.open("w", newline="", encoding=encoding) as file:
            writer = csv.writer(file)
            writer.writerow(columns)
            writer.writerows([_cell(getattr(row, column)) for column in columns] for row in self.rows(by))

    def _class_name(self, number: int) -> str | int:
        names = self.class_names or ()
        if 0 <= number < len(names) and names[number] != str(number):
            return names[number]
        return number


@dataclasses.dataclass(frozen=True, kw_only=True)
class Result:
    schema: int = 1
    kind: str = "score"
    by: str
    examples: int
    checkpoints: int
    trained_epochs: int
    not_finite: int  # examples whose loss or gradient is NaN or infinite
    top: list[Row]
    csv_file: str
    picture_file: str | None

    def to_json(self) -> str:
        return json.dumps(dataclasses.asdict(self), indent=2, allow_nan=False)

    def to_text(self) -> str:
        over = f"{self.checkpoints} checkpoint{'s' * (self.checkpoints > 1)}"
        lines = [f"The highest {self.by} among {self.examples:,} examples, over {over}:", "", *self._table(), ""]
        if self.not_finite:
            lines.append(f"NaN or infinite scores: {self.not_finite:,}. `dsource check` finds where they come from.")
        lines.append("Wrote " + " and ".join(filter(None, (self.csv_file, self.picture_file))))
        return "\n".join(lines)

    def _table(self) -> list[str]:
        rows = self.top[:_ROWS_IN_TEXT]
        aligners = dict.fromkeys(("rank", "index", "loss", "self_influence"), str.rjust)
        aligners |= {key: str.ljust for key in ("label", "predicted", "name") if getattr(rows[0], key) is not None}
        columns = []
        for key, align in aligners.items():
            cells = [key.replace("_", "-"), *(_as_text(getattr(row, key)) for row in rows)]
            columns.append([align(cell, max(map(len, cells))) for cell in cells])
        return ["  ".join(line).rstrip() for line in zip(*columns, strict=True)]


def highest_first(scores: np.ndarray) -> np.ndarray:
    """Return indices. A score that is no number comes first, and equal scores keep their order."""
    return np.argsort(-np.where(np.isfinite(scores), scores, np.inf), kind="stable")


def _as_text(value: str | float | None) -> str:
    if value is None:
        return "NaN"
    if isinstance(value, float):
        return f"{value:.4g}"
    return printable(str(value))


def _text(name: object) -> str:
    """Return the name with its bytes spelled out where they are no text, as in some file names."""
    if not isinstance(name, bytes):
        name = os.fsencode(str(name))
    return name.decode(errors="backslashreplace")


def _finite(value: np.floating) -> float | None:
    return float(f"{value:.7g}") if np.isfinite(value) else None


def _cell(value: str | float | None) -> str | float:
    """An apostrophe keeps a spreadsheet from running a name as a formula, or turning 007 into 7."""
    if value is None:
        return "nan"
    if isinstance(value, str) and (_FORMULA.match(value) or _NUMBER_OR_DATE.fullmatch(value)):
        return f"'{value}"
    return value
