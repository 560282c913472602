"""The class that ties a data set to its specs, dummy inputs and pictures."""

import abc
import contextlib
import os
from collections.abc import Sequence
from typing import Any

from dsource import describe, elements, nest
from dsource.errors import DsourceError, MissingModeError, NoRandomAccessError
from dsource.infer import infer_spec, looks_batched
from dsource.modes import Mode
from dsource.spec import Spec, as_specs


class DataSource(abc.ABC):
    """A data set with its modes. Write `get_inputs`; the other methods are worked out from it.

    Attributes:
        example_spec: Optionally, the specs of one example, in the structure of an element. Declare it to name
            classes and to state ranges. Override `get_input_spec` instead if it depends on the mode.
    """

    example_spec: Any = None

    @abc.abstractmethod
    def get_inputs(self, mode: Mode | str, batch_size: int | None = None) -> Any:
        """One epoch, as a `tf.data.Dataset` or any re-iterable of NumPy elements.

        An element is `x`, `(x, y)` or `(x, y, weight)`, each possibly nested. With `batch_size=None` it is one
        example. Raise `MissingModeError` for a mode that has no data.
        """

    def get_input_spec(self, mode: Mode | str, batch_size: int | None = None) -> Any:
        """A nest of `Spec` in the structure of an element. The batch dimension is None, as the last may be short."""
        mode, batch_size = Mode(mode), checked_batch_size(batch_size)
        if self.example_spec is None:
            return infer_spec(self.get_inputs(mode, batch_size), batched=batch_size is not None)
        specs = as_specs(self.example_spec)
        if mode is Mode.INFER:
            specs = elements.pack(elements.unpack(specs)[0])
        return nest.map_structure(Spec.batched, specs) if batch_size else specs

    def get_dummy_inputs(self, mode: Mode | str, batch_size: int | None = None) -> Any:
        """One made-up element that is valid for the model: NumPy, or TensorFlow's types if ragged or sparse."""
        mode, batch_size = Mode(mode), checked_batch_size(batch_size)
        return describe.dummy_element(self, mode, batch_size, self._declared_spec(mode, batch_size))

    def get_epoch_length(self, mode: Mode | str) -> int | None:
        """The number of examples in an epoch, or None if it is endless or cannot be known without reading it."""
        data = self.get_inputs(Mode(mode))
        count = describe.count_elements(data)
        return None if count and describe.yields_batches(self, Mode(mode), data) else count

    def get_examples(self, mode: Mode | str, indices: Sequence[int]) -> Any:
        """Optional: the NumPy batch of the examples at `indices`, which may be empty, repeated and in any order."""
        raise NoRandomAccessError(
            f"{type(self).__name__} cannot fetch examples by index. Use a DataSource that has get_examples and "
            "get_epoch_length, such as ArraySource."
        )

    def get_example_ids(self, mode: Mode | str) -> Sequence[str] | None:
        """Optional: a name for each example, such as its file, in the order of `get_examples`."""
        return None

    def feature_vis(self, features: Any) -> Any:
        """What to draw for one example's features.

        Override it to return a string, an array, a function that draws on a Matplotlib `Axes`, what this method
        returns, or any list or dict of those.
        """
        from dsource.vis.panels import to_panel

        return to_panel(features, self._specs_for_vis()[0])

    def label_vis(self, label: Any) -> Any:
        """What to draw for one example's label: by default its class name. Override it like `feature_vis`."""
        from dsource.vis.panels import to_panel

        return to_panel(label, self._specs_for_vis()[1], is_label=True)

    def input_vis(self, features: Any, labels: Any = None) -> Any:
        """What to draw for one example: its features and its label together."""
        from dsource.vis.panels import example_panel

        return example_panel(self.feature_vis(features), None if labels is None else self.label_vis(labels))

    def vis_input_data(self, features: Any, labels: Any = None) -> Any:
        """Show one example. Called from `vis_inputs`, it adds the example to the grid."""
        from dsource.vis.gallery import show_example

        return show_example(self.input_vis(*elements.to_numpy((features, labels))))

    def vis_inputs(
        self,
        mode: Mode | str = "train",
        batch_size: int | None = None,
        *,
        count: int = 16,
        path: str | os.PathLike[str] | None = None,
    ) -> Any:
        """Draw the first `count` examples, one at a time, into a grid.

        The grid goes to `path` if one is given, and otherwise inline in a notebook, to a window where there is a
        display, or else to a new PNG file in the working directory. Returns the path of the file, if it wrote one.
        """
        from dsource.vis.gallery import Gallery

        mode, batch_size = Mode(mode), checked_batch_size(batch_size)
        gallery = Gallery(count, path, mode, self._declared_spec(mode, None))
        data = self.get_inputs(mode, batch_size)

        def read() -> list[Any]:
            return list(describe.examples(data, batched=self._is_batched(mode, batch_size, data), count=count))

        with gallery.collecting():
            for example in describe.interruptibly(read) if elements.is_tf_dataset(data) else read():
                self.vis_input_data(*elements.unpack(example)[:2])
        return gallery.show()

    def create_profile(
        self, path: str | os.PathLike[str], mode: Mode | str, batch_size: int | None, skip_runs: int = 10
    ) -> None:
        """Write a Chrome trace of reading the inputs alone, after `skip_runs` elements of warm-up."""
        from dsource.input_trace import trace_inputs

        mode, batch_size = Mode(mode), checked_batch_size(batch_size)
        trace_inputs(lambda: self.get_inputs(mode, batch_size), path, skip_runs)

    def _is_batched(self, mode: Mode, batch_size: int | None, data: Any) -> bool:
        return batch_size is not None or describe.yields_batches(self, mode, data)

    def _declared_spec(self, mode: Mode, batch_size: int | None) -> Any:
        if self.example_spec is None and type(self).get_input_spec is DataSource.get_input_spec:
            return None
        specs = as_specs(self.get_input_spec(mode, batch_size))
        # An override that ignores `batch_size` describes one example, unless its shapes show a batch.
        if batch_size and not looks_batched(specs) and specs == as_specs(self.get_input_spec(mode, None)):
            return nest.map_structure(Spec.batched, specs)
        return specs

    def _specs_for_vis(self) -> tuple[Any, Any, Any]:
        from dsource.vis.gallery import open_gallery

        if gallery := open_gallery():
            return elements.unpack(gallery.specs)
        for mode in Mode:
            with contextlib.suppress(MissingModeError):
                return elements.unpack(self._declared_spec(mode, None))
        return None, None, None


def declared_spec(source: DataSource, mode: Mode | str, batch_size: int | None = None) -> Any:
    """The nest of Spec that a source promises, or None if it declares nothing and its specs are only inferred."""
    return source._declared_spec(Mode(mode), batch_size)


def checked_batch_size(batch_size: Any) -> int | None:
    if batch_size is None:
        return None
    if isinstance(batch_size, bool) or not hasattr(batch_size, "__index__") or batch_size < 1:
        raise DsourceError(f"batch_size must be a positive whole number, or None for no batches, not {batch_size!r}.")
    return int(batch_size)
