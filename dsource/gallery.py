"""Laying examples out in a grid, and sending it to a file, a notebook or a window."""

import contextlib
import contextvars
import io
import itertools
import math
import os
import sys
import textwrap
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.backends import backend_registry
from matplotlib.figure import Figure

from dsource.errors import DsourceError
from dsource.files import atomic_path
from dsource.modes import Mode
from dsource.panels import Drawing, Panel, Text, to_panel

MAX_EXAMPLES = 256
_MAX_DRAWINGS, _MAX_LINES = 6, 16
# In inches.
_DRAWING, _TEXT_ONLY, _LINE, _GAP, _CHARACTER = 1.7, 4.2, 0.16, 0.3, 0.075

_open: contextvars.ContextVar["Gallery | None"] = contextvars.ContextVar("gallery", default=None)


class Gallery:
    """The examples of one grid. `specs` are those declared for one of them, or None."""

    def __init__(
        self, count: int = 1, path: str | os.PathLike[str] | None = None, mode: Mode | None = None, specs: Any = None
    ) -> None:
        if not 1 <= count <= MAX_EXAMPLES:
            raise DsourceError(f"A grid holds from 1 to {MAX_EXAMPLES} examples, not {count}.")
        self.path = None if path is None else Path(path)
        if self.path and _format(self.path) not in ("png", "jpg", "jpeg", "webp", "svg", "pdf"):
            raise DsourceError(
                f"Cannot tell a picture format from {self.path.name}. End it in .png, .jpg, .svg or .pdf."
            )
        self.name, self.specs = f"dsource-{mode or 'example'}", specs
        self.panels: list[Panel] = []

    @contextlib.contextmanager
    def collecting(self) -> Iterator[None]:
        token = _open.set(self)
        try:
            yield
        finally:
            _open.reset(token)

    def show(self) -> Path | None:
        """Returns the file, if it wrote one."""
        if not self.panels:
            return None
        # The user's text is not mathematics, and a letter that the font lacks is no reason for a page of warnings.
        style: Any = {"text.parse_math": False, "text.usetex": False, "xtick.labelsize": 6, "ytick.labelsize": 6}
        with matplotlib.rc_context(style), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph .* missing")
            if self.path is None and _in_notebook():
                from IPython.display import Image, display

                picture = io.BytesIO()
                _lay_out(Figure(), self.panels).savefig(picture, format="png")
                display(Image(picture.getvalue()))
                return None
            if self.path is None and _has_display():
                from matplotlib import pyplot

                _lay_out(pyplot.figure(), self.panels)
                pyplot.show()
                return None
            path = self.path or _unused_path(self.name)
            with atomic_path(path) as draft:
                _lay_out(Figure(), self.panels).savefig(draft, format=_format(path), dpi=110)
            return path


def open_gallery() -> Gallery | None:
    return _open.get()


def show_example(picture: Any) -> Path | None:
    """Add an example to the grid that is being collected, or else show it alone."""
    gallery = open_gallery() or Gallery()
    gallery.panels.append(to_panel(picture))
    return None if open_gallery() else gallery.show()


def _lay_out(figure: Figure, panels: list[Panel]) -> Figure:
    """Each cell has its drawings side by side and its text below them."""
    parts = [list(panel.parts()) for panel in panels]
    drawings = [[(name, part) for name, part in cell if isinstance(part, Drawing)] for cell in parts]
    across = min(max(map(len, drawings)), _MAX_DRAWINGS)
    width = across * (_DRAWING + _GAP) - _GAP if across else _TEXT_ONLY
    captions = [
        _caption(cell, int(width / _CHARACTER), max(0, len(d) - across))
        for cell, d in zip(parts, drawings, strict=True)
    ]
    drawn = _DRAWING + _LINE if across else 0
    cell_width, cell_height = width + _GAP, drawn + _LINE * max(map(len, captions)) + _GAP
    columns = min(len(panels), max(1, round(math.sqrt(len(panels) * 1.3 * cell_height / cell_width))))
    columns = next((n for n in (columns, columns + 1, columns - 1) if n and len(panels) % n == 0), columns)
    total = (columns * cell_width + _GAP, math.ceil(len(panels) / columns) * cell_height + _GAP)
    figure.set_size_inches(*total)
    for number, (cell, caption) in enumerate(zip(drawings, captions, strict=True)):
        left = _GAP * 1.3 + number % columns * cell_width
        top = total[1] - _GAP - number // columns * cell_height
        for place, (name, drawing) in enumerate(cell[:across]):
            x, y = left + place * (_DRAWING + _GAP), top - _DRAWING
            axes = figure.add_axes((x / total[0], y / total[1], _DRAWING / total[0], _DRAWING / total[1]))
            axes.set_title(name[:28], size=8, pad=2, color="dimgray")
            drawing.draw(axes)
        x = left + width / 2 if across else left
        align = "center" if across else "left"
        figure.text(x / total[0], (top - drawn - 0.02) / total[1], "\n".join(caption), size=9, ha=align, va="top")
    return figure


def _caption(cell: list[tuple[str, Panel]], width: int, left_out: int) -> list[str]:
    texts = [f"{name}: {part.text}" if name else part.text for name, part in cell if isinstance(part, Text)]
    if left_out:
        texts.insert(0, f"({left_out} more drawings left out)")
    share = max(1, min(6, _MAX_LINES // max(1, len(texts))))
    lines = [line for text in texts for line in textwrap.wrap(text, width, max_lines=share, placeholder="…") or [""]]
    # The last line is the label, which must stay.
    return lines if len(lines) <= _MAX_LINES else [*lines[: _MAX_LINES - 2], "…", lines[-1]]


def _format(path: Path) -> str:
    return path.suffix[1:].lower()


def _unused_path(name: str) -> Path:
    paths = (Path(f"{name}-{number}.png" if number > 1 else f"{name}.png") for number in itertools.count(1))
    return next(path for path in paths if not path.exists())


def _in_notebook() -> bool:
    return "IPython" in sys.modules and hasattr(sys.modules["IPython"].get_ipython(), "kernel")


def _has_display() -> bool:
    # Matplotlib settles on a backend without windows where there is no display.
    return backend_registry.resolve_backend(matplotlib.get_backend())[1] is not None
