"""What `dsource score` reports, as JSON and as text."""

import dataclasses
import json

from dsource.models.scoring.table import Row

_ROWS_IN_TEXT = 10


@dataclasses.dataclass(frozen=True, kw_only=True)
class Result:
    schema: int = 1
    kind: str = "score"
    by: str
    examples: int
    checkpoints: int
    trained_epochs: int
    not_finite: int
    """Examples whose loss or gradient is NaN or infinite."""
    top: list[Row]
    csv_file: str
    picture_file: str | None

    def to_json(self) -> str:
        return json.dumps(dataclasses.asdict(self), indent=2, allow_nan=False)

    def to_text(self) -> str:
        over = "1 checkpoint" if self.checkpoints == 1 else f"{self.checkpoints} checkpoints"
        lines = [f"The highest {self.by} among {self.examples:,} examples, over {over}:", "", *self._table(), ""]
        if self.not_finite:
            lines.append(f"NaN or infinite scores: {self.not_finite:,}. `dsource check` finds where they come from.")
        lines.append("Wrote " + " and ".join(filter(None, (self.csv_file, self.picture_file))))
        return "\n".join(lines)

    def _table(self) -> list[str]:
        rows = [dataclasses.asdict(row) for row in self.top[:_ROWS_IN_TEXT]]
        order = ("rank", "index", "loss", "self_influence", "label", "predicted", "name")
        shown = [key for key in order if key in order[:4] or rows[0][key] is not None]
        columns = [[key.replace("_", "-"), *(as_text(row[key]) for row in rows)] for key in shown]
        aligned = [
            [(cell.rjust if key in order[:4] else cell.ljust)(max(map(len, cells))) for cell in cells]
            for key, cells in zip(shown, columns, strict=True)
        ]
        return ["  ".join(line).rstrip() for line in zip(*aligned, strict=True)]


def as_text(value: str | float | None) -> str:
    if value is None or isinstance(value, float):
        return "NaN" if value is None else f"{value:.4g}"
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in str(value))
