"""Drawing the examples of any data, in the way that its source draws them."""

import os
from pathlib import Path

from dsource import elements
from dsource.inputs import Inputs, Source
from dsource.inputs.sources import declared_spec, own_method
from dsource.nest import Element
from dsource.vis.gallery import Gallery, open_gallery, opens_windows, show_example
from dsource.vis.panels import example_panel, to_panel


def show_inputs(inputs: Inputs, *, count: int, path: str | os.PathLike[str] | None) -> Path | None:
    """Draw the first examples, by the source's own `vis_inputs` if it has one. Return the file, if one was written."""
    vis_inputs = own_method(inputs.source, "vis_inputs")
    if vis_inputs is None:
        return draw_grid(inputs, count=count, path=path)

    def draw() -> Path | None:
        return vis_inputs(inputs.source_mode, inputs.batch_size, count=count, path=path)

    if path is None and opens_windows():  # Only the main thread may, and the user decides how long one stays open.
        return draw()
    return inputs.run(draw)


def draw_grid(inputs: Inputs, *, count: int, path: str | os.PathLike[str] | None) -> Path | None:
    """Draw the first examples into a grid. Return the file, if one was written."""
    gallery = Gallery(count, path, inputs.mode, declared_spec(inputs.source, inputs.source_mode))
    examples = inputs.first_examples(count)
    with gallery.collecting():
        for example in examples:
            add_example(inputs.source, example)
    return gallery.show()


def add_example(source: Source, example: Element) -> None:
    """Add one example to the gallery that is collecting."""
    features, labels, _ = elements.unpack(example)
    gallery = open_gallery()
    if gallery:
        gallery.source = source
    if hasattr(source, "vis_input_data"):
        source.vis_input_data(features, labels)
        return
    feature_specs, label_specs, _ = elements.unpack(gallery and gallery.specs)
    show_example(example_panel(to_panel(features, feature_specs), to_panel(labels, label_specs, is_label=True)))
