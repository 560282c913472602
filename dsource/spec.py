"""What an array in a data set looks like."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Literal, Self

import numpy as np

from dsource import nest
from dsource.elements import is_a
from dsource.errors import DsourceError
from dsource.nest import Specs

Layout = Literal["dense", "ragged", "sparse"]


@dataclasses.dataclass(frozen=True, init=False, repr=False)
class Spec:
    """The shape and dtype of an array, and optionally the values that it may hold.

    Args:
        shape: None stands for a dimension that varies.
        dtype: A NumPy or TensorFlow dtype, or its name. Text is held as `object`.
        value_range: The least and the greatest value, both included.
        class_names: Values are indices into these, or one-hot rows if the last dimension has one place per name.
            With a `value_range` from -1 they are indices, of which -1 is padding.
        multi_hot: Each row has one place per name, and any number of them may be 1.
        layout: `ragged` and `sparse` stand for TensorFlow's tensors of those kinds.
    """

    shape: tuple[int | None, ...]
    dtype: np.dtype
    value_range: tuple[float, float] | None
    class_names: tuple[str, ...] | None
    multi_hot: bool
    layout: Layout

    def __init__(
        self,
        shape: Sequence[int | None],
        dtype: object = "float32",
        *,
        value_range: tuple[float, float] | None = None,
        class_names: Sequence[str] | None = None,
        multi_hot: bool = False,
        layout: Layout = "dense",
    ) -> None:
        if value_range is not None and not (len(value_range) == 2 and value_range[0] <= value_range[1]):
            raise DsourceError(f"value_range must be (least, greatest), such as (0, 1), not {value_range!r}.")
        if class_names is not None and (isinstance(class_names, str | int) or len(class_names) == 0):
            raise DsourceError(f"class_names must list one name per class, not {class_names!r}.")
        if layout not in ("dense", "ragged", "sparse"):
            raise DsourceError(f"layout must be 'dense', 'ragged' or 'sparse', not {layout!r}.")
        if value_range is not None:
            value_range = (value_range[0], value_range[1])
        if class_names is not None:
            class_names = tuple(map(str, class_names))
        vars(self).update(
            shape=_as_shape(shape),
            dtype=as_dtype(dtype),
            value_range=value_range,
            class_names=class_names,
            multi_hot=multi_hot,
            layout=layout,
        )
        if multi_hot and not self._has_place_for_each_class:
            raise DsourceError("A multi_hot spec needs class_names, one for each place in its last dimension.")

    @property
    def one_hot(self) -> bool:
        return self._has_place_for_each_class and not self.multi_hot and not self.is_padded

    @property
    def is_padded(self) -> bool:
        """Whether these are class numbers among which -1 stands for nothing, as those of a picture's boxes are."""
        return self.class_names is not None and self.value_range is not None and self.value_range[0] == -1

    @property
    def _has_place_for_each_class(self) -> bool:
        return self.class_names is not None and self.shape[-1:] == (len(self.class_names),)

    def batched(self, batch_size: int | None = None) -> Self:
        """Return this spec with a first dimension for the batch, which by default may vary."""
        return dataclasses.replace(self, shape=(batch_size, *self.shape))

    def __repr__(self) -> str:
        extras = {name: getattr(self, name) for name in ("value_range", "class_names", "multi_hot", "layout")}
        given = "".join(f", {name}={value!r}" for name, value in extras.items() if value not in (None, False, "dense"))
        return f"Spec({self.shape}, {self.dtype.name!r}{given})"


def as_specs(specs: Specs) -> Specs:
    """Return a nest of Spec, for a nest that may also hold TensorFlow's tensor specs and `keras.InputSpec`."""
    return nest.map_structure(_as_spec, specs)


def as_dtype(dtype: Any) -> np.dtype:
    if isinstance(dtype, str) and (dtype == "bfloat16" or dtype.startswith("float8")):
        import ml_dtypes

        dtype = getattr(ml_dtypes, dtype, dtype)
    if isinstance(dtype, str) and dtype == "string":
        dtype = object
    try:
        found = np.dtype(getattr(dtype, "as_numpy_dtype", dtype))
    except (TypeError, KeyError):
        raise DsourceError(f"{dtype!r} is not a dtype. Use one such as 'float32', 'int64' or 'string'.") from None
    if found.kind in "SUT":
        return np.dtype(object)
    return found


def _as_shape(shape: Sequence[int | None]) -> tuple[int | None, ...]:
    try:
        sizes = tuple(shape)
    except (TypeError, ValueError):
        sizes = (-1,)
    if not all(size is None or (isinstance(size, int | np.integer) and size >= 0) for size in sizes):
        raise DsourceError(f"{shape!r} is not a shape. List the sizes, with None for one that varies: (None, 28, 28).")
    return tuple(None if size is None else int(size) for size in sizes)


def _as_spec(spec: Specs) -> Spec:
    if isinstance(spec, Spec):
        return spec
    if is_a(spec, "keras", "InputSpec"):
        return Spec(_input_spec_shape(spec), spec.dtype or "float32")
    layouts: dict[str, Layout] = {"TensorSpec": "dense", "RaggedTensorSpec": "ragged", "SparseTensorSpec": "sparse"}
    for name, layout in layouts.items():
        if is_a(spec, "tensorflow", name):
            return Spec(spec.shape, spec.dtype, layout=layout)
    raise DsourceError(f"{spec!r} is not a spec. Use dsource.Spec, tf.TensorSpec or keras.InputSpec.")


def _input_spec_shape(spec: Specs) -> list[int | None]:
    shape: list[int | None]
    if spec.shape is not None:
        shape = list(spec.shape)
    elif spec.ndim is not None:
        shape = [None] * spec.ndim
    elif spec.min_ndim is not None:
        shape = [None] * spec.min_ndim
    else:
        raise DsourceError(f"{spec!r} does not say how many dimensions there are. Give it a shape or ndim.")
    for axis, size in spec.axes.items():
        shape[axis] = size
    return shape
