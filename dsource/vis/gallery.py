"""Laying examples out in a grid, and sending it to a file, a notebook or a window."""

import contextlib
import contextvars
import io
import math
import os
import sys
import textwrap
import warnings
from collections.abc import Iterator
from pathlib import Path

import matplotlib
from matplotlib.backends import backend_registry
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from dsource.errors import DsourceError
from dsource.files import atomic_path
from dsource.modes import Mode
from dsource.nest import Specs
from dsource.vis.panels import Drawing, Panel, Text, to_panel, with_words
from dsource.vis.vocabularies import find_vocabularies

MAX_EXAMPLES = 256
_MAX_DRAWINGS, _MAX_LINES = 6, 16  # for one example
_DRAWING_SIDE, _TEXT_WIDTH, _LINE_HEIGHT, _GAP, _CHARACTER_WIDTH = 1.7, 4.2, 0.16, 0.3, 0.075  # in inches
_MAX_LEGEND = 60
_SUFFIXES = (".png", ".jpg", ".jpeg", ".webp", ".svg", ".pdf")

_collecting: contextvars.ContextVar["Gallery | None"] = contextvars.ContextVar("gallery", default=None)


class Gallery:
    """The examples of one grid. `specs` are those declared for one of them, or None."""

    def __init__(
        self,
        count: int = 1,
        path: str | os.PathLike[str] | None = None,
        mode: Mode | None = None,
        specs: Specs = None,
    ) -> None:
        if not 1 <= count <= MAX_EXAMPLES:
            raise DsourceError(f"A grid holds from 1 to {MAX_EXAMPLES} examples, not {count}.")
        if path is not None and Path(path).suffix.lower() not in _SUFFIXES:
            name = Path(path).name
            raise DsourceError(f"Cannot tell a picture format from {name}. End it in .png, .jpg, .svg or .pdf.")
        self.path = path
        self.name = f"dsource-{mode or 'example'}"
        self.specs = specs
        self.source: object = None  # It may hold a vocabulary.
        self.panels: list[Panel] = []

    @contextlib.contextmanager
    def collecting(self) -> Iterator[None]:
        """Make `show_example` add to this grid."""
        token = _collecting.set(self)
        try:
            yield
        finally:
            _collecting.reset(token)

    def show(self) -> Path | None:
        """Draw the grid to its path, a notebook, a window or else a new file. Return the file, if there is one."""
        if not self.panels:
            return None
        panels = with_words(self.panels, lambda: find_vocabularies(self.source))
        # The user's text is not mathematics, and a letter that the font lacks is no reason for a page of warnings.
        style = {"text.parse_math": False, "text.usetex": False, "xtick.labelsize": 6, "ytick.labelsize": 6}
        with matplotlib.rc_context(style), warnings.catch_warnings():  # type: ignore[arg-type]
            warnings.filterwarnings("ignore", "Glyph .* missing")
            if self.path is None and _in_notebook():
                from IPython.display import Image, display

                picture = io.BytesIO()
                _lay_out(Figure(), panels).savefig(picture, format="png")
                display(Image(picture.getvalue()))
                return None
            if self.path is None and opens_windows():
                from matplotlib import pyplot

                _lay_out(pyplot.figure(), panels)
                pyplot.show()
                return None
            path = Path(self.path or _unused_path(self.name))
            with atomic_path(path) as draft:
                _lay_out(Figure(), panels).savefig(draft, format=path.suffix[1:].lower(), dpi=110)
            return path


def open_gallery() -> Gallery | None:
    """Return the gallery that is collecting examples, if any."""
    return _collecting.get()


def show_example(picture: object) -> Path | None:
    """Add an example to the grid that is being collected, or else show it alone."""
    gallery = open_gallery() or Gallery()
    gallery.panels.append(to_panel(picture))
    if open_gallery():
        return None
    return gallery.show()


def _lay_out(figure: Figure, panels: list[Panel]) -> Figure:
    """Give each panel a cell of the figure, with its drawings side by side and its text below them."""
    drawings = [panel.parts_of_type(Drawing) for panel in panels]
    across = min(max(map(len, drawings)), _MAX_DRAWINGS)
    if across:
        width, drawn_height = across * (_DRAWING_SIDE + _GAP) - _GAP, _DRAWING_SIDE + _LINE_HEIGHT
        text_offset, align = width / 2, "center"
    else:
        width, drawn_height, text_offset, align = _TEXT_WIDTH, 0, 0, "left"
    captions = [_caption(panel, int(width / _CHARACTER_WIDTH)) for panel in panels]
    cell_width = width + _GAP
    cell_height = drawn_height + _LINE_HEIGHT * max(map(len, captions)) + _GAP
    columns = _column_count(len(panels), cell_height / cell_width)
    page_width = columns * cell_width + _GAP
    legend_height = _add_legend(figure, [drawing for row in drawings for _, drawing in row], page_width)
    page_height = math.ceil(len(panels) / columns) * cell_height + _GAP + legend_height
    figure.set_size_inches(page_width, page_height)
    size = (_DRAWING_SIDE / page_width, _DRAWING_SIDE / page_height)
    for number, caption in enumerate(captions):
        row, column = divmod(number, columns)
        left = _GAP * 1.3 + column * cell_width
        top = page_height - _GAP - row * cell_height
        for place, (name, drawing) in enumerate(drawings[number][:across]):
            x, y = left + place * (_DRAWING_SIDE + _GAP), top - _DRAWING_SIDE
            axes = figure.add_axes((x / page_width, y / page_height, *size))
            axes.set_title(name[:28], size=8, pad=2, color="dimgray")
            drawing.draw(axes)
        x, y = left + text_offset, top - drawn_height - 0.02
        figure.text(x / page_width, y / page_height, "\n".join(caption), size=9, ha=align, va="top")
    return figure


def _add_legend(figure: Figure, drawings: list[Drawing], width: float) -> float:
    """Name the colours of all masks at the foot of the figure, and return the inches that this takes."""
    entries = sorted({item for drawing in drawings for item in drawing.legend.items()})[:_MAX_LEGEND]
    if not entries:
        return 0
    patches = [Patch(label=name[:24], facecolor=colour, edgecolor="dimgray") for _, (name, colour) in entries]
    entry_width = 0.6 + _CHARACTER_WIDTH * max(len(str(patch.get_label())) for patch in patches)
    columns = max(1, min(len(patches), int(width / entry_width)))
    figure.legend(handles=patches, loc="lower center", ncols=columns, fontsize=8, frameon=False, columnspacing=1)
    return math.ceil(len(patches) / columns) * 1.1 * _LINE_HEIGHT


def _column_count(cells: int, height_over_width: float) -> int:
    """Return the columns of a grid a little wider than tall, with a full last row if one more or less gives that."""
    ideal = min(cells, max(1, round(math.sqrt(cells * 1.3 * height_over_width))))
    for columns in (ideal, ideal + 1, ideal - 1):
        if columns and cells % columns == 0:
            return columns
    return ideal


def _caption(panel: Panel, characters: int) -> list[str]:
    """Return the panel's texts as lines of at most `characters`."""
    texts = []
    left_out = len(panel.parts_of_type(Drawing)) - _MAX_DRAWINGS
    if left_out > 0:
        texts.append(f"({left_out} more drawings left out)")
    for name, part in panel.parts_of_type(Text):
        texts.append(f"{name}: {part.text}" if name else part.text)
    lines = []
    for text in texts:
        lines_each = max(1, min(6, _MAX_LINES // len(texts)))
        lines += textwrap.wrap(text, characters, max_lines=lines_each, placeholder="…") or [""]
    if len(lines) > _MAX_LINES:
        lines[_MAX_LINES - 2 : -1] = ["…"]  # The last line is the label, which must stay.
    return lines


def default_path(mode: Mode | str, folder: Path) -> Path | None:
    """Return the new file in `folder` for a grid that has no path, or None where there is a window to show it in."""
    if opens_windows():
        return None
    return _unused_path(str(folder / f"dsource-{mode}"))


def _unused_path(name: str) -> Path:
    path, number = Path(f"{name}.png"), 1
    while path.exists():
        number += 1
        path = Path(f"{name}-{number}.png")
    return path


def _in_notebook() -> bool:
    return "IPython" in sys.modules and hasattr(sys.modules["IPython"].get_ipython(), "kernel")


def opens_windows() -> bool:
    # Matplotlib settles on a backend without windows where there is no display.
    return backend_registry.resolve_backend(matplotlib.get_backend())[1] is not None
