"""What to draw for an example, decided without drawing it."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import TypeVar

import numpy as np
from matplotlib.axes import Axes

from dsource import elements, nest
from dsource.infer import IMAGE_CHANNELS
from dsource.nest import Element
from dsource.spec import Spec

_MAX_TEXT = 400
_NUMBERS_AS_TEXT = 6
_MAX_BARS = 64

_PanelType = TypeVar("_PanelType", bound="Panel")


class Panel:
    """A part of an example's picture."""

    def parts(self, name: str = "") -> Iterator[tuple[str, "Panel"]]:
        """Yield the texts and drawings inside, each with its dotted name."""
        yield name, self

    def parts_of_type(self, kind: type[_PanelType]) -> list[tuple[str, _PanelType]]:
        return [(name, part) for name, part in self.parts() if isinstance(part, kind)]


@dataclasses.dataclass(frozen=True)
class Text(Panel):
    text: str


@dataclasses.dataclass(frozen=True)
class Drawing(Panel):
    draw: Callable[[Axes], object]


@dataclasses.dataclass(frozen=True)
class Group(Panel):
    members: tuple[tuple[str, Panel], ...]

    def parts(self, name: str = "") -> Iterator[tuple[str, Panel]]:
        for key, member in self.members:
            yield from member.parts(".".join(filter(None, (name, key))))


def to_panel(value: Element, spec: Element = None, *, is_label: bool = False) -> Panel:
    """Return a panel for a string, an array, a function of an Axes, a panel, or a nest of those."""
    if isinstance(value, Panel):
        return value
    if value is None:
        return Group(())
    if isinstance(value, Mapping):
        if not isinstance(spec, Mapping):
            spec = {}
        return Group(tuple((str(key), to_panel(value[key], spec.get(key), is_label=is_label)) for key in value))
    if nest.is_nested(value):
        if not isinstance(spec, tuple | list) or len(spec) != len(value):
            spec = [None] * len(value)
        return Group(tuple(("", to_panel(part, spec[index], is_label=is_label)) for index, part in enumerate(value)))
    if callable(value):
        return Drawing(value)
    if not isinstance(spec, Spec):
        spec = Spec(())  # with no class names and no range
    return _array_panel(elements.to_array(value), spec, is_label)


def example_panel(features: object, label: object) -> Panel:
    """Join features and label. The label is named where it could be taken for more of the features' text."""
    shown_features = to_panel(features)
    label_name = "label" if shown_features.parts_of_type(Text) else ""
    return Group((("", shown_features), (label_name, to_panel(label, is_label=True))))


def _array_panel(array: Element, spec: Spec, is_label: bool) -> Panel:
    if elements.is_ragged(array):
        return _text(array.to_list())
    if elements.is_sparse(array):
        # Listed, since the dense form of a sparse value may be vast.
        entries = zip(array.indices.numpy()[:_MAX_TEXT], array.values.numpy(), strict=False)
        return _text([f"{','.join(map(str, place))}: {_to_string(value)}" for place, value in entries] or "(empty)")
    if array.size == 0:
        return Text("(empty)")
    if array.dtype.kind in "OSUTmM":
        return _text(array.reshape(-1)[:_MAX_TEXT].tolist())
    if array.dtype.kind == "c":
        array = np.abs(array)
    names = spec.class_names
    if array.ndim <= 1 or array.size == 1:
        return _vector_panel(array.reshape(-1), names, is_label)
    if names and array.shape[-1] == len(names):
        return _array_panel(array.argmax(axis=-1), Spec((), "int64", class_names=names), is_label)
    if array.ndim == 2 and 1 in array.shape:
        return _vector_panel(array.reshape(-1), names, is_label)
    return Drawing(lambda axes: _draw_image(axes, array, spec))


def _vector_panel(values: np.ndarray, names: tuple[str, ...] | None, is_label: bool) -> Panel:
    """Read the values as one-hot classes, scores for each class, class indices, or else plain numbers."""
    numbers = values.astype(float)
    binary = bool(np.isin(numbers, (0, 1)).all())
    if names:
        one_for_each_class = len(values) == len(names) > 1
        if one_for_each_class and binary:
            return _text(", ".join(names[index] for index in np.flatnonzero(numbers)) or "(no class)")
        if one_for_each_class and values.dtype.kind not in "iu":
            likeliest = np.argsort(-numbers)[:3]
            return _text(", ".join(f"{names[index]} {numbers[index]:.2f}" for index in likeliest if numbers[index]))
        known = dict(enumerate(names))
        return _text([known.get(number, f"{number:g} (no such class)") for number in numbers[:_MAX_TEXT]])
    if is_label and len(values) > 1 and binary and numbers.sum() == 1:
        return Text(f"{numbers.argmax()} (one-hot)")
    if values.dtype.kind in "biu" and values.dtype != np.uint8:
        return _text(values[:_MAX_TEXT].tolist())
    if len(values) <= _NUMBERS_AS_TEXT:
        return _text(numbers.tolist())
    return Drawing(lambda axes: _draw_vector(axes, numbers))


def _text(value: object) -> Text:
    text = _to_string(value)
    if len(text) > _MAX_TEXT:
        text = text[:_MAX_TEXT] + "…"
    return Text("".join(letter if letter.isprintable() or letter == "\n" else " " for letter in text))


def _to_string(value: object) -> str:
    if isinstance(value, list):
        separator = " | " if value and isinstance(value[0], list) else " "
        return separator.join(map(_to_string, value[:_MAX_TEXT]))
    if isinstance(value, float | np.floating):
        return f"{value:.4g}"
    if not isinstance(value, bytes):
        return str(value)
    try:
        return value.decode()
    except UnicodeDecodeError:
        readable = value[: 4 * _MAX_TEXT].decode(errors="replace")
        if readable.count("\ufffd") < len(readable) / 10 + 1:
            return readable
        return f"({len(value):,} bytes)"


def _draw_vector(axes: Axes, numbers: np.ndarray) -> None:
    finite = np.where(np.isfinite(numbers), numbers, np.nan)
    if len(numbers) <= _MAX_BARS:
        axes.stairs(finite, np.arange(len(numbers) + 1) - 0.5, fill=True)
    else:
        axes.plot(finite, linewidth=0.7)
    axes.locator_params(nbins=3)
    axes.tick_params(length=1.5, pad=0.5)  # or the numbers would reach into the next drawing
    _flag_non_finite(axes, numbers)


def _draw_image(axes: Axes, array: np.ndarray, spec: Spec) -> None:
    while array.ndim > 3:
        array = array[0]
    if array.ndim == 3 and array.shape[2] not in IMAGE_CHANNELS and array.shape[0] in IMAGE_CHANNELS:
        array = np.moveaxis(array, 0, -1)
    if array.ndim == 3 and array.shape[2] not in (3, 4):
        array = array[..., 0]
    pixels = array.astype(np.float32)
    low, high = _display_range(pixels[np.isfinite(pixels)], spec)
    scaled = np.clip(np.nan_to_num((pixels - low) / (high - low or 1)), 0, 1)
    elongated = max(array.shape[:2]) > 4 * min(array.shape[:2])
    colours = "viridis" if spec.class_names else "gray"
    axes.imshow(scaled, cmap=colours, vmin=0, vmax=1, aspect="auto" if elongated else "equal")
    axes.set_axis_off()
    _flag_non_finite(axes, pixels)


def _display_range(pixels: np.ndarray, spec: Spec) -> tuple[float, float]:
    """Return the declared range, or else the usual one that holds the values, so that a dark picture looks dark."""
    if spec.class_names:
        return 0, len(spec.class_names) - 1
    if spec.value_range and np.isfinite(spec.value_range).all():
        return spec.value_range
    if pixels.size == 0:
        return 0, 1
    low, high = float(pixels.min()), float(pixels.max())
    if low >= 0 and high <= 1:
        return 0, 1
    if low >= 0 and 32 < high <= 255:
        return 0, 255
    return low, high


def _flag_non_finite(axes: Axes, values: np.ndarray) -> None:
    count = np.count_nonzero(~np.isfinite(values))
    if count:
        box = {"facecolor": "white", "edgecolor": "none", "pad": 1}
        axes.text(0.03, 0.97, f"{count} not finite", color="red", size=8, va="top", transform=axes.transAxes, bbox=box)
