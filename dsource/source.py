"""The class that ties a data set to its specs, dummy inputs and pictures."""

import abc
import contextlib
import os
from collections.abc import Sequence
from pathlib import Path

from dsource import elements, nest
from dsource.errors import MissingModeError, NoRandomAccessError
from dsource.inputs import checked_batch_size, open_inputs
from dsource.inputs.indexed import for_mode
from dsource.inputs.sources import declared_spec, derived
from dsource.inputs.tracing import trace_inputs
from dsource.modes import Mode
from dsource.nest import Element, Specs
from dsource.pipeline.lengths import finite_length
from dsource.spec import Spec, as_specs


class DataSource(abc.ABC):
    """A data set with its modes. Write `get_inputs`; the other methods are worked out from it.

    Those methods read a copy of the pipeline, so they fill none of its caches.

    Attributes:
        example_spec: Optionally, the specs of one example, in the structure of an element. Declare it to name
            classes and to state ranges. Override `get_input_spec` instead if it depends on the mode.
    """

    example_spec: Specs = None

    @abc.abstractmethod
    def get_inputs(self, mode: Mode | str, batch_size: int | None = None) -> Element:
        """Return one epoch, as a `tf.data.Dataset` or any re-iterable of NumPy elements.

        An element is `x`, `(x, y)` or `(x, y, weight)`, each possibly nested. With `batch_size=None` it is one
        example. Raise `MissingModeError` for a mode that has no data.
        """

    @derived
    def get_input_spec(self, mode: Mode | str, batch_size: int | None = None) -> Specs:
        """Return a nest of `Spec` like an element. The batch dimension is None, as the last batch may be short."""
        if self.example_spec is None:
            with open_inputs(self, mode, batch_size) as inputs:
                return inputs.inferred_spec(batched=batch_size is not None)
        specs = for_mode(mode, as_specs(self.example_spec))
        if checked_batch_size(batch_size):
            return nest.map_structure(Spec.batched, specs)
        return specs

    @derived
    def get_dummy_inputs(self, mode: Mode | str, batch_size: int | None = None) -> Element:
        """Return one made-up element that is valid for the model: NumPy, or TensorFlow's types if ragged or sparse."""
        with open_inputs(self, mode, batch_size) as inputs:
            return inputs.dummy_element()

    @derived
    def get_epoch_length(self, mode: Mode | str) -> int | None:
        """Return the number of examples in an epoch, or None if it is endless or unknown without reading it."""
        with open_inputs(self, mode) as inputs:
            count = finite_length(inputs.root)
            if count and inputs.is_batched:
                return None
            return count

    def get_examples(self, mode: Mode | str, indices: Sequence[int]) -> Element:
        """Optional: return the NumPy batch of the examples at `indices`, which may be empty, repeat, or be unsorted."""
        raise NoRandomAccessError(
            f"{type(self).__name__} cannot fetch examples by index. Use a DataSource that has get_examples and "
            "get_epoch_length, such as ArraySource."
        )

    def get_example_ids(self, mode: Mode | str) -> Sequence[str] | None:
        """Optional: return a name for each example, such as its file, in the order of `get_examples`."""
        return None

    def feature_vis(self, features: Element) -> Element:
        """Return what to draw for one example's features.

        Override it to return a string, an array, a function that draws on a Matplotlib `Axes`, what this method
        returns, or any list or dict of those.
        """
        from dsource.vis.panels import to_panel

        return to_panel(features, self._specs_for_vis()[0])

    def label_vis(self, label: Element) -> Element:
        """Return what to draw for one example's label: by default its class name. Override it like `feature_vis`."""
        from dsource.vis.panels import to_panel

        return to_panel(label, self._specs_for_vis()[1], is_label=True)

    def input_vis(self, features: Element, labels: Element = None) -> Element:
        """Return what to draw for one example: its features and its label together."""
        from dsource.vis.panels import example_panel

        if labels is None:
            return example_panel(self.feature_vis(features), None)
        return example_panel(self.feature_vis(features), self.label_vis(labels))

    def vis_input_data(self, features: Element, labels: Element = None) -> Path | None:
        """Show one example. Called from `vis_inputs`, it adds the example to the grid."""
        from dsource.vis.gallery import show_example

        return show_example(self.input_vis(*elements.to_numpy((features, labels))))

    @derived
    def vis_inputs(
        self,
        mode: Mode | str = "train",
        batch_size: int | None = None,
        *,
        count: int = 16,
        path: str | os.PathLike[str] | None = None,
    ) -> Path | None:
        """Draw the first `count` examples, one at a time, into a grid.

        The grid goes to `path` if one is given, and otherwise inline in a notebook, to a window where there is a
        display, or else to a new PNG file in the working directory. Returns the path of the file, if it wrote one.
        """
        from dsource.vis.examples import draw_grid

        with open_inputs(self, mode, batch_size) as inputs:
            return draw_grid(inputs, count=count, path=path)

    def create_profile(
        self, path: str | os.PathLike[str], mode: Mode | str, batch_size: int | None, skip_runs: int = 10
    ) -> None:
        """Write a Chrome trace of reading the inputs alone, after `skip_runs` elements of warm-up."""
        with open_inputs(self, mode, batch_size) as inputs:
            trace_inputs(inputs, path, skip_runs)

    def prepare(self, path: str | os.PathLike[str]) -> Path:
        """Read each mode once into a store in the folder `path`, which `dsource.sources.from_path` opens.

        Data that is random or endless is refused. An earlier store there is replaced, and a run that was interrupted
        is taken up again. Returns the folder.
        """
        from dsource.store.preparing import prepare

        return prepare(self, path)

    def _specs_for_vis(self) -> tuple[Element, Element, Element]:
        from dsource.vis.gallery import open_gallery

        if gallery := open_gallery():
            return elements.unpack(gallery.specs)
        for mode in Mode:
            with contextlib.suppress(MissingModeError):
                return elements.unpack(declared_spec(self, mode))
        return None, None, None
