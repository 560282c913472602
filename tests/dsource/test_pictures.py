import sys
from types import SimpleNamespace

import keras
import numpy as np
import pytest
import tensorflow as tf
from matplotlib.figure import Figure
from PIL import Image

from dsource import DsourceError, Spec
from dsource.elements import unpack
from dsource.inputs import open_inputs
from dsource.sources import ArraySource
from dsource.vis import gallery
from dsource.vis.examples import show_inputs
from dsource.vis.panels import Drawing, Text, example_panel, to_panel, with_words
from dsource.vis.vocabularies import find_vocabularies

IMAGES = np.random.default_rng(0).integers(0, 256, (5, 8, 8, 3), np.uint8)
LABELS = np.arange(5) % 2
NAMES = Spec((), "int64", class_names=["cat", "dog", "eel"])


def texts(panel):
    return [(name, part.text) for name, part in panel.parts() if isinstance(part, Text)]


@pytest.mark.parametrize(
    ("label", "text"),
    [
        (1, "dog"),
        (7, "7 (no such class)"),
        ([0.0, 0.0, 1.0], "eel"),
        ([1, 0, 1], "cat, eel"),
        ([0.25, 0.75, 0.0], "dog 0.75, cat 0.25"),
    ],
)
def test_class_names(label, text):
    assert to_panel(np.array(label), NAMES, is_label=True) == Text(text)


def test_nested_groups():
    panel = to_panel({"photo": IMAGES[0], "more": {"note": b"caf\xc3\xa9\x1b", "curve": np.ones(30)}})
    assert [name for name, part in panel.parts() if isinstance(part, Drawing)] == ["photo", "more.curve"]
    assert texts(panel) == [("more.note", "café ")]


@pytest.mark.parametrize("batch_size", [None, 2])
def test_overrides_get_one_example_at_a_time_and_compose(tmp_path, batch_size):
    seen = []

    class Custom(ArraySource):
        def feature_vis(self, features):
            return [super().feature_vis(features), lambda axes: seen.append(features.shape), r"$\notmath{$"]

    source = Custom(IMAGES, LABELS, class_names=["cat", "dog"])
    source.vis_inputs("train", batch_size, count=3, path=tmp_path / "grid.png")
    assert seen == [(8, 8, 3)] * 3
    assert texts(source.input_vis(IMAGES[0], 1))[-1] == ("label", "dog")


@pytest.mark.parametrize("element", [IMAGES, IMAGES[..., 0], (IMAGES, LABELS), (IMAGES, IMAGES)], ids=range(4))
@pytest.mark.parametrize("batched", [False, True])
def test_bare_datasets_are_shown_by_example(element, batched):
    dataset = tf.data.Dataset.from_tensor_slices(element)
    with open_inputs(dataset.batch(2) if batched else dataset) as inputs:
        seen = [unpack(example)[0] for example in inputs.first_examples(16)]
    np.testing.assert_array_equal(seen, element[0] if isinstance(element, tuple) else element)


def test_awkward_values_are_drawn(tmp_path):
    batch = {
        "ragged": tf.ragged.constant([[1, 2], []]),
        "sparse": tf.sparse.from_dense([[0.0, 2.0], [0.0, 0.0]]),
        "nan": np.full((2, 4, 4), np.nan),
        "channels first": np.ones((2, 3, 5, 5)),
        "video": np.ones((2, 2, 5, 5, 3)),
        "complex": np.ones((2, 99), complex),
    }
    with open_inputs([batch]) as inputs:
        path = show_inputs(inputs, count=16, path=tmp_path / "grid.png")
    with Image.open(path) as picture:
        assert len(picture.getcolors(10_000)) > 2


def test_without_a_display_each_grid_gets_a_new_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    source = ArraySource(IMAGES)
    written = [source.vis_input_data(IMAGES[0]).name for _ in range(2)]
    assert written == ["dsource-example.png", "dsource-example-2.png"]


def test_window(monkeypatch):
    from matplotlib import pyplot

    shown = []
    monkeypatch.setattr(gallery, "opens_windows", lambda: True)
    monkeypatch.setattr(pyplot, "show", lambda: shown.append(len(pyplot.gcf().axes)))
    assert ArraySource(IMAGES).vis_inputs(count=2) is None
    pyplot.close()
    assert shown == [2]


def test_notebook(monkeypatch):
    shown = []
    shell = SimpleNamespace(kernel=object())
    monkeypatch.setitem(sys.modules, "IPython", SimpleNamespace(get_ipython=lambda: shell, version_info=(9, 0)))
    monkeypatch.setitem(sys.modules, "IPython.display", SimpleNamespace(Image=bytes, display=shown.append))
    assert ArraySource(IMAGES).vis_inputs(count=1) is None
    assert shown[0].startswith(b"\x89PNG")


def test_unknown_format(tmp_path):
    with pytest.raises(DsourceError, match=r"\.png"):
        ArraySource(IMAGES).vis_inputs(path=tmp_path / "grid.txt")


def drawn(panel):
    """Return the axes of an example's drawings."""
    return gallery._lay_out(Figure(), [panel]).axes


def test_boxes_are_drawn_on_their_picture_with_their_names():
    label = {"boxes": np.array([[1, 2, 5, 8], [-1] * 4]), "labels": np.array([2, -1])}
    (axes,) = drawn(example_panel(IMAGES[0], to_panel(label, {"labels": NAMES})))
    assert [patch.get_bbox().bounds for patch in axes.patches] == [(0.5, 1.5, 4, 6)]
    assert [text.get_text() for text in axes.texts] == ["eel"]
    (axes,) = drawn(example_panel({"image": IMAGES[0], "objects": {"bbox": np.array([[0.25, 0, 1, 0.5]])}}, None))
    assert (axes.patches[0].get_bbox().bounds, axes.get_title()) == ((-0.5, 1.5, 4, 6), "read as rel_yxyx")


@pytest.mark.parametrize("form", [lambda mask: mask[..., None], np.eye(3).__getitem__, lambda mask: mask[None]])
@pytest.mark.parametrize(("spec", "names"), [(NAMES, ["cat", "dog", "eel"]), (None, ["0", "1", "2"])])
def test_a_mask_is_drawn_over_its_picture_in_the_colours_of_the_legend(form, spec, names):
    mask = np.arange(64).reshape(8, 8) // 22
    _, axes = drawn(example_panel(IMAGES[0], to_panel(form(mask), spec, is_label=True)))
    (legend,), (_, overlay) = axes.figure.legends, axes.images
    assert [text.get_text() for text in legend.get_texts()] == names
    colours = np.array([patch.get_facecolor()[:3] for patch in legend.get_patches()])
    assert len(np.unique(colours, axis=0)) == 3
    np.testing.assert_allclose(overlay.get_array()[..., :3], colours[mask])


WORDS = ["", "[UNK]", "the", "cat", "sat"]


@pytest.mark.parametrize(
    "make",
    [
        lambda: WORDS,
        lambda: {word: number for number, word in enumerate(WORDS)},
        lambda: keras.Sequential([keras.layers.TextVectorization(vocabulary=WORDS[2:], name="vocab")]),
    ],
)
def test_token_ids_are_shown_as_words(monkeypatch, make):
    script = {"vocab": make(), "word_counts": {"a": 1, "b": 1, "c": 4}}
    monkeypatch.setattr("dsource.vis.vocabularies.user_namespaces", lambda: [script])
    example = example_panel({"ids": np.array([2, 3, 4, 0, 0, 0]), "segment": np.array([2, 2])}, 1)
    (panel,) = with_words([example], lambda: find_vocabularies(None))
    assert texts(panel) == [("ids by vocab", "the cat sat [3 × id 0]"), ("segment", "2 2"), ("label", "1")]
