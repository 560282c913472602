"""What to draw for an example, decided without drawing it."""

import dataclasses
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TypeVar

import numpy as np
from matplotlib.axes import Axes

from dsource import elements, nest
from dsource.infer import IMAGE_CHANNELS
from dsource.nest import Element, Specs
from dsource.spec import Spec
from dsource.vis.overlays import Boxes, Colour, Mask
from dsource.vis.vocabularies import Vocabulary

_MAX_TEXT = 400
_NUMBERS_AS_TEXT = 6
_MAX_BARS = 64
_MAX_READINGS = 3
_BOX_KEY = re.compile(r"(?i)(^|_)b?box(es)?$")
_CLASS_KEY = re.compile(r"(?i)(^|_)(labels?|class(es)?|cls|category(_id)?)$")
_MASK_KEY = re.compile(r"(?i)mask|seg|label|annot")
_NO_TOKENS_KEY = re.compile(r"(?i)mask|type|segment|position|length")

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
    """`legend` has the name and the colour of each class in it, by its number."""

    draw: Callable[[Axes], object]
    legend: Mapping[float, tuple[str, Colour]] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Picture(Drawing):
    """An array in rows and columns, which may turn out to be another picture's mask."""

    array: np.ndarray
    spec: Spec


@dataclasses.dataclass(frozen=True)
class BoxList(Text):
    """Boxes, which are listed as numbers unless there is a picture to draw them on."""

    boxes: Boxes


@dataclasses.dataclass(frozen=True)
class Ids(Text):
    """Whole numbers, which are shown as words if a vocabulary has them."""

    values: np.ndarray
    is_label: bool


@dataclasses.dataclass(frozen=True)
class Group(Panel):
    members: tuple[tuple[str, Panel], ...]

    def parts(self, name: str = "") -> Iterator[tuple[str, Panel]]:
        for key, member in self.members:
            yield from member.parts(".".join(filter(None, (name, key))))


def to_panel(value: Element, spec: Specs = None, *, is_label: bool = False) -> Panel:
    """Return a panel for a string, an array, a function of an Axes, a panel, or a nest of those."""
    if isinstance(value, Panel):
        return value
    if value is None:
        return Group(())
    if isinstance(value, Mapping):
        if not isinstance(spec, Mapping):
            spec = {}
        panels = {str(key): to_panel(value[key], spec.get(key), is_label=is_label) for key in value}
        return Group(tuple(_with_boxes(panels, value, spec).items()))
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
    """Join features and label, with masks and boxes over their picture.

    The label is named where it could be taken for more of the features' text.
    """
    shown_features = to_panel(features)
    label_name = "label" if shown_features.parts_of_type(Text) else ""
    feature_parts = list(shown_features.parts())
    parts = [*feature_parts, *to_panel(label, is_label=True).parts(label_name)]
    pictures = [place for place, (_, part) in enumerate(feature_parts) if isinstance(part, Picture)]
    if not pictures:
        return Group(tuple(parts))
    unmasked = [place for place in pictures if not _MASK_KEY.search(parts[place][0])]
    return Group(tuple(_with_overlays(parts, (unmasked or pictures)[0], len(feature_parts))))


def with_words(panels: Sequence[Panel], find: Callable[[], Sequence[Vocabulary]]) -> list[Panel]:
    """Return the panels with words for token ids. Where vocabularies disagree, each reading is named after its own."""
    if not any(_token_ids(panel) for panel in panels):
        return list(panels)
    vocabularies = find()
    return [Group(tuple(_worded_parts(panel, vocabularies))) for panel in panels]


def _worded_parts(panel: Panel, vocabularies: Sequence[Vocabulary]) -> Iterator[tuple[str, Panel]]:
    tokens = _token_ids(panel)
    inputs = [ids.values for ids in tokens if not ids.is_label]
    for name, part in panel.parts():
        titles: dict[str, str] = {}  # by the words, so that vocabularies which agree give one line
        if isinstance(part, Ids) and any(part is ids for ids in tokens):
            for vocabulary in vocabularies:
                words = vocabulary.words(part.values)
                if words and not (part.is_label and _could_be_tags(part.values, inputs, vocabulary)):
                    titles.setdefault(words, f"{name} by {vocabulary.name}".strip())
        if not titles:
            yield name, part
        for words in list(titles)[:_MAX_READINGS]:
            yield titles[words], _text(words)


def _token_ids(panel: Panel) -> list[Ids]:
    return [ids for name, ids in panel.parts_of_type(Ids) if ids.values.max() > 1 and not _NO_TOKENS_KEY.search(name)]


def _could_be_tags(labels: np.ndarray, inputs: Sequence[np.ndarray], vocabulary: Vocabulary) -> bool:
    """Return whether labels are more likely a tag for each word: they are small, and are not the next words."""
    are_next = any(len(ids) == len(labels) and (ids[1:] == labels[:-1]).mean() > 0.5 for ids in inputs)
    return not are_next and labels.max() < min(50, (vocabulary.size or np.inf) / 4)


def _with_boxes(
    panels: dict[str, Panel], value: Mapping[str, Element], specs: Mapping[str, Element]
) -> dict[str, Panel]:
    """Return a dict's panels, with one in place of those for its boxes and their classes."""
    keys = [key for key in value if isinstance(key, str) and not nest.is_nested(value[key])]
    box_key = next((key for key in keys if _BOX_KEY.search(key) and np.shape(value[key])[-1:] == (4,)), None)
    if box_key is None:
        return panels
    rows = elements.to_array(value[box_key]).reshape(-1, 4)
    class_key = next((key for key in keys if _CLASS_KEY.search(key) and np.size(value[key]) == len(rows)), "")
    classes = elements.to_array(value[class_key]).ravel() if class_key else None
    if classes is not None and classes.dtype.kind not in "iuf":
        class_key, classes = "", None
    boxes = Boxes(rows, classes, getattr(specs.get(class_key), "class_names", None), is_y_first=box_key == "bbox")
    listed = BoxList(_text(rows[boxes.is_real].astype(float).tolist() or "(none)").text, boxes)
    return {key: listed if key == box_key else panel for key, panel in panels.items() if key != class_key}


def _with_overlays(parts: list[tuple[str, Panel]], place: int, first_label: int) -> Iterator[tuple[str, Panel]]:
    """Yield the parts, with boxes drawn on the picture at `place`, and each mask on a copy of it."""
    picture = parts[place][1]
    assert isinstance(picture, Picture)
    size = _as_image(picture.array).shape[:2]
    boxes = [part.boxes for _, part in parts if isinstance(part, BoxList)]

    def draw_with_boxes(axes: Axes) -> None:
        picture.draw(axes)
        for found in boxes:
            found.draw(axes, size)

    for number, (name, part) in enumerate(parts):
        if number == place:
            yield name, Drawing(draw_with_boxes) if boxes else picture
        elif isinstance(part, Picture) and (number >= first_label or _MASK_KEY.search(name)):
            yield name, _masked(picture, part) or part
        elif not isinstance(part, BoxList):
            yield name, part


def _masked(picture: Picture, other: Picture) -> Drawing | None:
    """Return the picture under the other, if that is a mask of about its shape."""
    mask, size = Mask.of(other.array, other.spec.class_names), _as_image(picture.array).shape[:2]
    if mask is None or abs(np.log(size[0] / size[1] * mask.values.shape[1] / mask.values.shape[0])) > 0.1:
        return None

    def draw(axes: Axes) -> None:
        picture.draw(axes)
        mask.draw(axes, size, opacity=0.6)

    return Drawing(draw, mask.legend)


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
    if names and array.shape[-1] == len(names) and (array.ndim > 2 or spec.one_hot or array.dtype.kind == "f"):
        return _array_panel(array.argmax(axis=-1), Spec((), "int64", class_names=names), is_label)
    if array.ndim == 2 and 1 in array.shape:
        return _vector_panel(array.reshape(-1), names, is_label)
    mask = Mask.of(array, names) if names else None
    if mask:
        return Picture(lambda axes: _draw_mask(axes, mask), mask.legend, array=array, spec=spec)
    return Picture(lambda axes: _draw_image(axes, array, spec), array=array, spec=spec)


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
        listed = _text(values[:_MAX_TEXT].tolist())
        return Ids(listed.text, values, is_label) if len(values) > 1 else listed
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


def _as_image(array: np.ndarray) -> np.ndarray:
    """Return rows and columns, of grey values or of colours."""
    while array.ndim > 3:
        array = array[0]
    if array.ndim == 3 and array.shape[2] not in IMAGE_CHANNELS and array.shape[0] in IMAGE_CHANNELS:
        array = np.moveaxis(array, 0, -1)
    if array.ndim == 3 and array.shape[2] not in (3, 4):
        array = array[..., 0]
    return array


def _draw_mask(axes: Axes, mask: Mask) -> None:
    axes.imshow(np.zeros(mask.values.shape), cmap="gray", vmin=0, vmax=1)
    mask.draw(axes, mask.values.shape, opacity=1)
    axes.set_axis_off()


def _draw_image(axes: Axes, array: np.ndarray, spec: Spec) -> None:
    array = _as_image(array)
    pixels = array.astype(np.float32)
    low, high = _display_range(pixels[np.isfinite(pixels)], spec)
    scaled = np.clip(np.nan_to_num((pixels - low) / (high - low or 1)), 0, 1)
    elongated = max(array.shape[:2]) > 4 * min(array.shape[:2])
    axes.imshow(scaled, cmap="gray", vmin=0, vmax=1, aspect="auto" if elongated else "equal")
    axes.set_axis_off()
    _flag_non_finite(axes, pixels)


def _display_range(pixels: np.ndarray, spec: Spec) -> tuple[float, float]:
    """Return the declared range, or else the usual one that holds the values, so that a dark picture looks dark."""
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
