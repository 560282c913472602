"""What to draw for an example, decided without drawing it."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from dsource import elements, nest
from dsource.infer import IMAGE_CHANNELS
from dsource.spec import Spec

_MAX_TEXT = 400
_NUMBERS_AS_TEXT = 6
_MAX_BARS = 64


class Panel:
    """A part of an example's picture."""

    def parts(self, name: str = "") -> Iterator[tuple[str, "Panel"]]:
        """The texts and drawings inside, each with its dotted name."""
        yield name, self


@dataclasses.dataclass(frozen=True)
class Text(Panel):
    text: str


@dataclasses.dataclass(frozen=True)
class Drawing(Panel):
    draw: Callable[[Any], Any]


@dataclasses.dataclass(frozen=True)
class Group(Panel):
    members: tuple[tuple[str, Panel], ...]

    def parts(self, name: str = "") -> Iterator[tuple[str, Panel]]:
        for key, member in self.members:
            yield from member.parts(".".join(filter(None, (name, key))))


def to_panel(value: Any, spec: Any = None, *, is_label: bool = False) -> Panel:
    """A panel for a string, an array, a function of an Axes, a panel, or a nest of those."""
    if isinstance(value, Panel):
        return value
    if value is None:
        return Group(())
    if isinstance(value, Mapping):
        specs = spec if isinstance(spec, Mapping) else {}
        return Group(tuple((str(k), to_panel(part, specs.get(k), is_label=is_label)) for k, part in value.items()))
    if nest.is_nested(value):
        matching = spec if isinstance(spec, tuple | list) and len(spec) == len(value) else [None] * len(value)
        return Group(tuple(("", to_panel(*pair, is_label=is_label)) for pair in zip(value, matching, strict=True)))
    if callable(value):
        return Drawing(value)
    return _array_panel(elements.to_array(value), spec if isinstance(spec, Spec) else None, is_label)


def example_panel(features: Any, label: Any) -> Panel:
    """The label is marked as such where it could be taken for more of the features' text."""
    features, label = to_panel(features), to_panel(label, is_label=True)
    has_text = any(isinstance(part, Text) for _, part in features.parts())
    return Group((("", features), ("label" if has_text else "", label)))


def _array_panel(array: Any, spec: Spec | None, is_label: bool) -> Panel:
    if elements.is_ragged(array):
        return _text(array.to_list())
    if elements.is_sparse(array):
        # Listed, since the dense form of a sparse value may be vast.
        places = [",".join(map(str, place)) for place in array.indices.numpy()[:_MAX_TEXT]]
        return _text([f"{p}: {_words(v)}" for p, v in zip(places, array.values.numpy(), strict=False)] or "(empty)")
    if array.size == 0:
        return Text("(empty)")
    if array.dtype.kind in "OSUTmM":
        return _text(array.reshape(-1)[:_MAX_TEXT].tolist())
    if array.dtype.kind == "c":
        array = np.abs(array)
    names = spec.class_names if spec else None
    if array.ndim <= 1 or array.size == 1:
        return _vector_panel(array.reshape(-1), names, is_label)
    if names and array.shape[-1] == len(names):
        return _array_panel(array.argmax(axis=-1), Spec((), "int64", class_names=names), is_label)
    if array.ndim == 2 and 1 in array.shape:
        return _vector_panel(array.reshape(-1), names, is_label)
    return Drawing(lambda axes: _draw_image(axes, array, spec))


def _vector_panel(values: np.ndarray, names: tuple[str, ...] | None, is_label: bool) -> Panel:
    numbers = values.astype(float)
    binary = bool(np.isin(numbers, (0, 1)).all())
    if names and len(values) == len(names) > 1 and (binary or values.dtype.kind not in "iu"):
        if binary:
            return _text(", ".join(names[index] for index in np.flatnonzero(numbers)) or "(no class)")
        return _text(", ".join(f"{names[i]} {numbers[i]:.2f}" for i in np.argsort(-numbers)[:3] if numbers[i]))
    if names:
        known = dict(enumerate(names))
        return _text([known.get(number, f"{number:g} (no such class)") for number in numbers[:_MAX_TEXT]])
    if is_label and len(values) > 1 and binary and numbers.sum() == 1:
        return Text(f"{numbers.argmax()} (one-hot)")
    if values.dtype.kind in "biu" and values.dtype != np.uint8:
        return _text(values[:_MAX_TEXT].tolist())
    if len(values) <= _NUMBERS_AS_TEXT:
        return _text(numbers.tolist())
    return Drawing(lambda axes: _draw_vector(axes, numbers))


def _text(value: Any) -> Text:
    text = "".join(c if c.isprintable() or c == "\n" else " " for c in _words(value)[: _MAX_TEXT + 1])
    return Text(text if len(text) <= _MAX_TEXT else text[:_MAX_TEXT] + "…")


def _words(value: Any) -> str:
    if isinstance(value, list):
        return (" | " if value and isinstance(value[0], list) else " ").join(map(_words, value[:_MAX_TEXT]))
    if isinstance(value, bytes):
        try:
            return value.decode()
        except UnicodeDecodeError:
            readable = value[: 4 * _MAX_TEXT].decode(errors="replace")
            return readable if readable.count("\ufffd") < len(readable) / 10 + 1 else f"({len(value):,} bytes)"
    return f"{value:.4g}" if isinstance(value, float | np.floating) else str(value)


def _draw_vector(axes: Any, numbers: np.ndarray) -> None:
    finite = np.where(np.isfinite(numbers), numbers, np.nan)
    if len(numbers) <= _MAX_BARS:
        axes.stairs(finite, np.arange(len(numbers) + 1) - 0.5, fill=True)
    else:
        axes.plot(finite, linewidth=0.7)
    axes.locator_params(nbins=3)
    _flag_non_finite(axes, numbers)


def _draw_image(axes: Any, array: np.ndarray, spec: Spec | None) -> None:
    while array.ndim > 3:
        array = array[0]
    if array.ndim == 3 and array.shape[2] not in IMAGE_CHANNELS:
        array = np.moveaxis(array, 0, -1) if array.shape[0] in IMAGE_CHANNELS else array[..., 0]
    if array.ndim == 3 and array.shape[2] == 1:
        array = array[..., 0]
    pixels = array.astype(np.float32)
    finite = pixels[np.isfinite(pixels)]
    low, high = _display_range(finite if finite.size else np.zeros(1), spec)
    scaled = np.clip(np.nan_to_num((pixels - low) / (high - low or 1)), 0, 1)
    elongated = max(array.shape[:2]) > 4 * min(array.shape[:2])
    colours = "viridis" if spec and spec.class_names else "gray"
    axes.imshow(scaled, cmap=colours, vmin=0, vmax=1, aspect="auto" if elongated else "equal")
    axes.set_axis_off()
    _flag_non_finite(axes, pixels)


def _display_range(pixels: np.ndarray, spec: Spec | None) -> tuple[float, float]:
    """The declared range, or else the usual one that holds the values, so that a dark picture looks dark."""
    if spec and spec.class_names:
        return 0, len(spec.class_names) - 1
    if spec and spec.value_range and np.isfinite(spec.value_range).all():
        return spec.value_range
    low, high = float(pixels.min()), float(pixels.max())
    if low >= 0 and high <= 1:
        return 0, 1
    return (0, 255) if low >= 0 and 32 < high <= 255 else (low, high)


def _flag_non_finite(axes: Any, values: np.ndarray) -> None:
    if count := int((~np.isfinite(values)).sum()):
        box = {"facecolor": "white", "edgecolor": "none", "pad": 1}
        axes.text(0.03, 0.97, f"{count} not finite", color="red", size=8, va="top", transform=axes.transAxes, bbox=box)
