"""Masks and boxes, drawn over their picture in a colour for each class."""

import dataclasses
from collections.abc import Sequence

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.patches import Rectangle

Colour = tuple[float, float, float, float]

_CLEAR: Colour = (0, 0, 0, 0)
_MOST_UNNAMED_VALUES = 32
_NAMED_IN_CLASS = 4  # The other boxes of a class have its colour, and more names would hide the picture.
_BACKGROUNDS = ("0", "#000000", "background", "bg", "none", "unlabeled", "void")
# The ten strong colours first, and their grey last, since grey pictures are common.
_ORDER = (6, 0, 4, 2, 8, 18, 12, 16, 10, 7, 1, 5, 3, 9, 19, 13, 17, 11, 14)


def colour_of(number: int) -> Colour:
    return matplotlib.colormaps["tab20"](_ORDER[(number - 1) % len(_ORDER)])


@dataclasses.dataclass(frozen=True)
class Mask:
    """A class for each pixel. `legend` has the name and the colour of each that occurs, by its value."""

    values: np.ndarray
    legend: dict[float, tuple[str, Colour]]

    @classmethod
    def of(cls, array: np.ndarray, class_names: Sequence[str] | None) -> "Mask | None":
        """Return the mask that an array is, with its classes as numbers or one-hot, or None if it is a picture."""
        if array.ndim == 3:
            if array.shape[0] < min(array.shape[1:]):
                array = np.moveaxis(array, 0, -1)
            is_one_hot = np.isin(array, (0, 1)).all() and (array.sum(axis=-1) <= 1).all()
            if array.shape[-1] > 1 and not is_one_hot:
                return None
            array = array.argmax(axis=-1) if array.shape[-1] > 1 else array[..., 0]
        found = np.unique(array)
        if array.ndim != 2 or not np.isfinite(found).all() or (len(found) > _MOST_UNNAMED_VALUES and not class_names):
            return None
        legend, known = {}, dict(enumerate(class_names or ()))
        for value in found.astype(float).tolist():
            name = known.get(value, f"{value:.4g}")
            number = int(value) if value.is_integer() else round(255 * value)
            legend[value] = name, _CLEAR if name.lower() in _BACKGROUNDS else colour_of(number)
        return cls(array, legend)

    def draw(self, axes: Axes, size: tuple[int, int], opacity: float) -> None:
        colours = np.array([colour for _, colour in self.legend.values()]) * (1, 1, 1, opacity)
        pixels = colours[np.searchsorted(list(self.legend), self.values)]
        axes.imshow(pixels, extent=(-0.5, size[1] - 0.5, size[0] - 0.5, -0.5), interpolation="nearest")


@dataclasses.dataclass(frozen=True)
class Boxes:
    """Rows of four numbers, each with a class number if there are any."""

    rows: np.ndarray
    classes: np.ndarray | None
    class_names: Sequence[str] | None
    is_y_first: bool  # if they are shares of the sides, as in tensorflow-datasets

    def in_pixels(self, size: tuple[int, int]) -> tuple[np.ndarray, str]:
        """Return left, top, right and bottom, and how the numbers were read if they cannot be just that."""
        rows, sides = self.rows[self.is_real].astype(float), np.tile(size[::-1], 2)
        are_shares = rows.size > 0 and rows.max() <= 1.001
        are_corners = (rows[:, 2:] >= rows[:, :2]).all()
        first, second = rows[:, :2], rows[:, 2:]
        if are_shares and not are_corners:
            return np.hstack([first - second / 2, first + second / 2]) * sides, "read as rel_center_xywh"
        if are_shares and self.is_y_first:
            return rows[:, [1, 0, 3, 2]] * sides, "read as rel_yxyx"
        if are_shares:
            return rows * sides, "read as rel_xyxy"
        if are_corners:
            return rows, ""
        return np.hstack([first, first + second]), "read as xywh"

    @property
    def is_real(self) -> np.ndarray:
        """Which rows are no padding."""
        is_real = self.rows.max(axis=1) > 0
        return is_real if self.classes is None else is_real & (self.classes >= 0)

    def draw(self, axes: Axes, size: tuple[int, int]) -> None:
        corners, reading = self.in_pixels(size)
        known = dict(enumerate(self.class_names or ()))
        classes = [0] * len(corners) if self.classes is None else self.classes[self.is_real].astype(int).tolist()
        for place, ((left, top, right, bottom), number) in enumerate(zip(corners - 0.5, classes, strict=True)):
            colour = colour_of(number + 1)
            axes.add_patch(Rectangle((left, top), right - left, bottom - top, fill=False, color=colour, linewidth=1.2))
            if self.classes is not None and classes[:place].count(number) < _NAMED_IN_CLASS:
                is_at_top = top < size[0] / 10
                axes.text(
                    max(left, 0),
                    max(top, 0),
                    known.get(number, str(number))[:20],
                    size=6,
                    color="white" if sum(colour[:3]) < 1.75 else "black",
                    va="top" if is_at_top else "bottom",
                    bbox={"facecolor": colour, "edgecolor": "none", "pad": 0.8},
                    clip_on=True,
                )
        if reading:
            axes.set_title(reading, size=8, pad=2, color="dimgray")
