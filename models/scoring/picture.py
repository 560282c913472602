"""The top examples, drawn by their own source."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from dsource import DataSource, elements
from dsource.models.scoring.result import as_text
from dsource.models.scoring.table import Row
from dsource.vis.gallery import Gallery
from dsource.vis.panels import to_panel

# What fits on a line under a picture.
_NAME_CHARACTERS = 22


def draw(
    gallery: Gallery, source: DataSource, rows: Sequence[Row], examples: Mapping[int, Any], by: str
) -> Path | None:
    with gallery.collecting():
        for row in rows:
            drawn = len(gallery.panels)
            source.vis_input_data(*elements.unpack(examples[row.index])[:2])
            if len(gallery.panels) > drawn:
                gallery.panels[-1] = to_panel([gallery.panels[-1], *_caption(row, by)])
    return gallery.show()


def _caption(row: Row, by: str) -> list[str]:
    name = as_text(row.name or f"example {row.index}")
    lines = [
        f"#{row.rank} {by} {as_text(row.loss if by == 'loss' else row.self_influence)}",
        name if len(name) <= _NAME_CHARACTERS else "…" + name[1 - _NAME_CHARACTERS :],
    ]
    return lines if row.predicted is None else [f"predicted: {as_text(row.predicted)}", *lines]
