"""Every example's scores, and their CSV file."""

import csv
import dataclasses
import os
import re
from collections.abc import Iterator, Sequence

import numpy as np

from dsource.files import atomic_path

RANKINGS = ("loss", "self-influence")
_FORMULA = re.compile(r"\s*[=+\-@＝＋－＠]|[\t\r\n]")  # noqa: RUF001
_NUMBER_OR_DATE = re.compile(r"(?i)\s*(true|false|[.$(]?\d[\d\s.,:/%e+)-]*)\s*")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Row:
    rank: int
    index: int
    name: str | None
    label: str | int | None
    predicted: str | int | None
    """At the last checkpoint. This and the label are None unless each example has one class."""
    loss: float | None
    self_influence: float | None
    """None if it is not finite."""


@dataclasses.dataclass(frozen=True)
class Scores:
    """Means over the checkpoints, by example index."""

    loss: np.ndarray
    self_influence: np.ndarray
    classes: np.ndarray | None = None
    """Shape (examples, 2): the label and the prediction."""
    names: Sequence[str] | None = None
    class_names: Sequence[str] | None = None

    def rows(self, by: str) -> Iterator[Row]:
        for rank, index in enumerate(highest_first(self.loss if by == "loss" else self.self_influence).tolist(), 1):
            classes = None if self.classes is None else self.classes[index].tolist()
            label, predicted = map(self._class_name, classes) if classes else (None, None)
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
        is_ascii = all(_text(name).isascii() for names in (self.names, self.class_names) for name in _all(names))
        with (
            atomic_path(path) as draft,
            draft.open("w", newline="", encoding="utf-8" if is_ascii else "utf-8-sig") as file,
        ):
            writer = csv.writer(file)
            writer.writerow(columns)
            writer.writerows([_cell(getattr(row, column)) for column in columns] for row in self.rows(by))

    def _class_name(self, number: int) -> str | int:
        names = self.class_names or ()
        return names[number] if 0 <= number < len(names) and names[number] != str(number) else number


def highest_first(scores: np.ndarray) -> np.ndarray:
    """Indices. A score that is no number comes first, and equal scores keep their order."""
    return np.argsort(-np.where(np.isfinite(scores), scores, np.inf), kind="stable")


def _all(names: Sequence[str] | None) -> Sequence[str]:
    return () if names is None else names


def _text(name: object) -> str:
    """File names may hold bytes that are no text."""
    return os.fsencode(name if isinstance(name, bytes) else str(name)).decode(errors="backslashreplace")


def _finite(value: np.floating) -> float | None:
    return float(f"{value:.7g}") if np.isfinite(value) else None


def _cell(value: str | float | None) -> str | float:
    """An apostrophe keeps a spreadsheet from running a name as a formula, or turning 007 into 7."""
    if isinstance(value, str):
        return f"'{value}" if _FORMULA.match(value) or _NUMBER_OR_DATE.fullmatch(value) else value
    return "nan" if value is None else value
