"""Every example's scores, their CSV file, and what the command reports of them."""

import csv
import dataclasses
import json
import math
import os
import re
from collections.abc import Iterator, Sequence

import numpy as np

from dsource.explain import printable
from dsource.files import atomic_path

RANKINGS = ("loss", "self-influence")
_ROWS_IN_TEXT = 10
_LEAST_KAPPA = 0.3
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
    suggested: str | int | None = None  # the prediction, where it is held out and makes the label unlikely

    def text_of(self, column: str) -> str:
        if column == "suggested" and self.suggested is None:
            return ""
        return _as_text(getattr(self, column))

    def caption(self, by: str) -> list[str]:
        name = _as_text(self.name or f"example {self.index}")
        if len(name) > _CAPTION_CHARACTERS:
            name = "…" + name[1 - _CAPTION_CHARACTERS :]
        lines = [f"#{self.rank} {by} {_as_text(getattr(self, by.replace('-', '_')))}", name]
        if self.suggested is not None:
            lines.insert(0, f"suggested: {_as_text(self.suggested)}")
        elif self.predicted is not None:
            lines.insert(0, f"predicted: {_as_text(self.predicted)}")
        return lines


@dataclasses.dataclass(frozen=True)
class Agreement:
    """How often the predictions are the labels, and how often they would be if they were dealt out at random."""

    accuracy: float
    chance: float
    is_enough: bool  # for a ranking to mean something


@dataclasses.dataclass(frozen=True)
class Scores:
    """Means over the checkpoints, or else held-out scores, by example index."""

    loss: np.ndarray
    self_influence: np.ndarray
    classes: np.ndarray | None = None  # of shape (examples, 2): the label and the prediction
    names: Sequence[str] | None = None
    class_names: Sequence[str] | None = None
    is_suggested: np.ndarray | None = None

    def agreement(self) -> Agreement | None:
        """Return None without classes. Enough is well on the way from chance to perfect, and more than luck."""
        if self.classes is None or not np.isfinite(self.loss).any():
            return None
        pairs = self.classes[np.isfinite(self.loss)]
        seen, numbers = np.unique(pairs, return_inverse=True)
        labels, predicted = numbers.reshape(-1, 2).T
        accuracy = float(np.mean(labels == predicted))
        label_shares = np.bincount(labels, minlength=len(seen)) / len(labels)
        chance = float(label_shares[predicted].mean())
        luck = 3 * math.sqrt(chance * (1 - chance) / len(labels))
        return Agreement(accuracy, chance, accuracy - chance > max(_LEAST_KAPPA * (1 - chance), luck))

    def rows(self, by: str) -> Iterator[Row]:
        for rank, index in enumerate(highest_first(getattr(self, by.replace("-", "_"))).tolist(), 1):
            label = predicted = suggested = None
            if self.classes is not None:
                label, predicted = map(self._class_name, self.classes[index].tolist())
            if self.is_suggested is not None and self.is_suggested[index]:
                suggested = predicted
            yield Row(
                rank=rank,
                index=index,
                name=None if self.names is None else _text(self.names[index]),
                label=label,
                predicted=predicted,
                loss=_finite(self.loss[index]),
                self_influence=_finite(self.self_influence[index]),
                suggested=suggested,
            )

    def write_csv(self, path: str | os.PathLike[str], by: str) -> None:
        absent = {"name": self.names is None, "label": self.classes is None, "predicted": self.classes is None}
        absent["suggested"] = self.is_suggested is None
        columns = [field.name for field in dataclasses.fields(Row) if not absent.get(field.name)]
        # Without a byte-order mark, Excel reads UTF-8 as the local code page.
        encoding = "utf-8"
        for names in (self.names, self.class_names):
            if names is not None and not all(_text(name).isascii() for name in names):
                encoding = "utf-8-sig"
        with atomic_path(path) as draft, draft.open("w", newline="", encoding=encoding) as file:
            writer = csv.writer(file)
            writer.writerow(columns)
            writer.writerows([_cell(row, column) for column in columns] for row in self.rows(by))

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
    held_out_model: str | None = None  # what predicted each example from the others, if no network did
    suggestions: int | None = None
    accuracy: float | None = None  # this and the next two are None unless there is one class for each example
    chance_accuracy: float | None = None
    learned_enough: bool | None = None

    def to_json(self) -> str:
        return json.dumps(dataclasses.asdict(self), indent=2, allow_nan=False)

    def to_text(self) -> str:
        over = f"over {self.checkpoints} checkpoint{'s' * (self.checkpoints > 1)}"
        if self.held_out_model:
            over = "each predicted without its own label"
        lines = [f"The highest {self.by} among {self.examples:,} examples, {over}:", "", *self._table(), ""]
        lines += self._verdict()
        if self.not_finite:
            lines.append(f"NaN or infinite scores: {self.not_finite:,}. `dsource check` finds where they come from.")
        lines.append("Wrote " + " and ".join(filter(None, (self.csv_file, self.picture_file))))
        return "\n".join(lines)

    def _verdict(self) -> list[str]:
        if self.accuracy is None:
            return []
        lines = [
            f"The predictions match {self.accuracy:.1%} of the labels. Chance would match {self.chance_accuracy:.1%}."
        ]
        if self.held_out_model:
            lines.append(f"They come from {self.held_out_model}.")
        if not self.learned_enough:
            lines.append(
                "Warning: the model learned too little for this ranking to mean anything. Give more examples or "
                "better --features, and run `dsource check` to see whether the labels belong to their examples."
            )
        elif self.suggestions:
            lines.append(f"Another label is suggested for {self.suggestions:,} in all, in the CSV file's last column.")
        return lines

    def _table(self) -> list[str]:
        rows = self.top[:_ROWS_IN_TEXT]
        aligners = dict.fromkeys(("rank", "index", "loss", "self_influence"), str.rjust)
        for key in ("label", "predicted", "suggested", "name"):
            if any(getattr(row, key) is not None for row in rows):
                aligners[key] = str.ljust
        columns = []
        for key, align in aligners.items():
            cells = [key.replace("_", "-"), *(row.text_of(key) for row in rows)]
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


def _cell(row: Row, column: str) -> str | float:
    """An apostrophe keeps a spreadsheet from running a name as a formula, or turning 007 into 7."""
    value = getattr(row, column)
    if value is None and column == "suggested":
        return ""
    if value is None:
        return "nan"
    if not isinstance(value, str):
        return value
    text = printable(value, keep="\t\n")  # The file is often read with `cat` or `head`.
    if _FORMULA.match(text) or _NUMBER_OR_DATE.fullmatch(text):
        return f"'{text}"
    return text
