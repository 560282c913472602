"""Any kind of data as a DataSource."""

import functools
import inspect
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from dsource import describe, elements, nest
from dsource.dummy import dummy_like
from dsource.errors import DsourceError, MissingModeError, NoRandomAccessError
from dsource.infer import could_be_batch, infer_spec, looks_batched
from dsource.iterables import Batches, OneShotBatches, PyDatasetBatches, RegeneratedBatches
from dsource.modes import Mode
from dsource.source import DataSource

# What Keras uses, for a function that requires a batch size when none is asked for.
DEFAULT_BATCH_SIZE = 32


def as_source(data: Any, *, validation_data: Any = None) -> DataSource:
    """A DataSource as it is, or one around a DataSource class, a data set, arrays, or a function that returns any.

    Bare data is the `train` mode, and `validation_data` is the `eval` mode.
    """
    if validation_data is not None:
        return WithValidation(as_source(data), _as_source(validation_data, shuffle=False))
    return _as_source(data, shuffle=True)


def _as_source(data: Any, *, shuffle: bool) -> DataSource:
    if isinstance(data, DataSource):
        return data
    if inspect.isclass(data) and issubclass(data, DataSource):
        return data()
    if elements.is_tf_dataset(data) or isinstance(data, Batches):
        return BareSource(data)
    if elements.is_py_dataset(data):
        return BareSource(PyDatasetBatches(data, shuffle=shuffle))
    if _is_arrays(data):
        from dsource.sources.arrays import ArraySource

        features, labels, weights = elements.unpack(data)
        return ArraySource(features, labels, sample_weight=weights, shuffle=shuffle, rescale=False)
    if isinstance(data, Iterator):
        return BareSource(OneShotBatches(data))
    if isinstance(data, tuple | list) and any(map(_is_data_set, data[:3])):
        raise DsourceError(
            f"Got a {type(data).__name__} of {len(data)} data sets where one was expected. Give one, or a function "
            "with a `mode` parameter that returns the one for 'train' or 'eval'."
        )
    if isinstance(data, Iterable) and not inspect.isclass(data) and not isinstance(data, str | bytes | Mapping):
        return BareSource(Batches(data))
    if callable(data) and not elements.is_a(data, "keras", "Layer"):
        return FunctionSource(data, shuffle=shuffle)
    found = "None" if data is None else f"a {type(data).__name__}"
    raise DsourceError(
        f"Cannot read {found} as data. Give a DataSource, a tf.data.Dataset, a Keras PyDataset, an iterable of "
        "batches, a tuple of arrays, or a function that returns one of them."
    )


def _is_arrays(data: Any) -> bool:
    """Whole arrays come bare, or in tuples and dicts. A list of arrays is a list of batches."""
    if isinstance(data, list) or (isinstance(data, tuple) and any(isinstance(part, tuple) for part in data[1:])):
        return False
    leaves = nest.flatten(data)
    return bool(leaves) and all(hasattr(leaf, "__array__") and not inspect.isclass(leaf) for leaf in leaves)


def _is_data_set(value: Any) -> bool:
    return isinstance(value, DataSource) or elements.is_tf_dataset(value) or elements.is_py_dataset(value)


def _only_train(mode: Mode | str) -> MissingModeError:
    return MissingModeError(
        f"This data has no {mode} mode: a bare data set is the train mode. For others, give a DataSource, a function "
        "with a `mode` parameter, or a script that passes validation_data."
    )


class BareSource(DataSource):
    """One data set, which keeps its own batches whatever size is asked for."""

    def __init__(self, data: Any) -> None:
        self.data = data

    def get_inputs(self, mode: Mode | str, batch_size: int | None = None) -> Any:
        if Mode(mode) is not Mode.TRAIN:
            raise _only_train(mode)
        return self.data

    def get_input_spec(self, mode: Mode | str, batch_size: int | None = None) -> Any:
        data = self.get_inputs(mode)
        return infer_spec(data, batched=self._is_batched(Mode(mode), None, data))

    def get_dummy_inputs(self, mode: Mode | str, batch_size: int | None = None) -> Any:
        data = self.get_inputs(mode)
        if not self._is_batched(Mode(mode), None, data):
            return super().get_dummy_inputs(mode)
        return dummy_like(elements.peek(data)[0])

    def get_epoch_length(self, mode: Mode | str) -> int | None:
        data = self.get_inputs(mode)
        if type(data) is Batches and isinstance(data.original, Sequence):
            return sum(1 if (n := elements.batch_length(batch)) is None else n for batch in data)
        count = describe.count_elements(data)
        if not count:
            return count
        # Specs of unknown rank would have to be read.
        shapes = [getattr(spec, "shape", None) for spec in nest.flatten(data.element_spec)]
        if any(shape is None or shape.rank is None for shape in shapes):
            return None
        if not self._is_batched(Mode(mode), None, data):
            return None if all(shape.rank and shape[0] is None for shape in shapes) else count
        return None if shapes[0][0] is None else count * shapes[0][0]

    def get_examples(self, mode: Mode | str, indices: Sequence[int]) -> Any:
        raise NoRandomAccessError(
            "A bare data set cannot fetch examples by index. Use arrays, or a DataSource that has get_examples and "
            "get_epoch_length."
        )

    def _is_batched(self, mode: Mode, batch_size: int | None, data: Any) -> bool:
        if elements.is_tf_dataset(data):
            return looks_batched(infer_spec(data))
        return could_be_batch(infer_spec(elements.peek(data)))

    def _declared_spec(self, mode: Mode, batch_size: int | None) -> Any:
        return None


class Delegate(DataSource):
    """Hands every call to the source that `resolve` picks for the mode."""

    def resolve(self, mode: Mode, batch_size: int | None = None, *, anew: bool = False) -> tuple[DataSource, Mode]:
        raise NotImplementedError

    def get_inputs(self, mode: Mode | str, batch_size: int | None = None) -> Any:
        source, mode = self.resolve(Mode(mode), batch_size, anew=True)
        return source.get_inputs(mode, batch_size)

    def get_input_spec(self, mode: Mode | str, batch_size: int | None = None) -> Any:
        source, mode = self.resolve(Mode(mode), batch_size)
        return source.get_input_spec(mode, batch_size)

    def get_dummy_inputs(self, mode: Mode | str, batch_size: int | None = None) -> Any:
        source, mode = self.resolve(Mode(mode), batch_size)
        return source.get_dummy_inputs(mode, batch_size)

    def get_epoch_length(self, mode: Mode | str) -> int | None:
        source, mode = self.resolve(Mode(mode))
        return source.get_epoch_length(mode)

    def get_examples(self, mode: Mode | str, indices: Sequence[int]) -> Any:
        source, mode = self.resolve(Mode(mode))
        return source.get_examples(mode, indices)

    def get_example_ids(self, mode: Mode | str) -> Sequence[str] | None:
        source, mode = self.resolve(Mode(mode))
        return source.get_example_ids(mode)

    def feature_vis(self, features: Any) -> Any:
        return self.resolve(Mode.TRAIN)[0].feature_vis(features)

    def label_vis(self, label: Any) -> Any:
        return self.resolve(Mode.TRAIN)[0].label_vis(label)

    def input_vis(self, features: Any, labels: Any = None) -> Any:
        return self.resolve(Mode.TRAIN)[0].input_vis(features, labels)

    def vis_inputs(
        self,
        mode: Mode | str = "train",
        batch_size: int | None = None,
        *,
        count: int = 16,
        path: str | os.PathLike[str] | None = None,
    ) -> Any:
        source, mode = self.resolve(Mode(mode), batch_size)
        return source.vis_inputs(mode, batch_size, count=count, path=path)

    def _is_batched(self, mode: Mode, batch_size: int | None, data: Any) -> bool:
        source, mode = self.resolve(mode, batch_size)
        return source._is_batched(mode, batch_size, data)

    def _declared_spec(self, mode: Mode, batch_size: int | None) -> Any:
        source, mode = self.resolve(mode, batch_size)
        return source._declared_spec(mode, batch_size)


class WithValidation(Delegate):
    """Two sources, the second of which is the eval mode."""

    def __init__(self, train: DataSource, validation: DataSource) -> None:
        self.train, self.validation = train, validation

    def resolve(self, mode: Mode, batch_size: int | None = None, *, anew: bool = False) -> tuple[DataSource, Mode]:
        return (self.validation, Mode.TRAIN) if mode is Mode.EVAL else (self.train, mode)


class FunctionSource(Delegate):
    """A function that builds the data, called anew for each `get_inputs`."""

    def __init__(self, function: Callable[..., Any], *, shuffle: bool = True) -> None:
        self.function = function
        self._shuffle = shuffle
        self._parameters = inspect.signature(function).parameters
        self._built: dict[tuple[Any, ...], tuple[DataSource, bool]] = {}

    def resolve(self, mode: Mode, batch_size: int | None = None, *, anew: bool = False) -> tuple[DataSource, Mode]:
        arguments = self._arguments(mode, batch_size)
        key = tuple(arguments.items())
        lacks_mode = mode is not Mode.TRAIN and "mode" not in arguments
        if lacks_mode and any(not has_modes for _, has_modes in self._built.values()):
            raise _only_train(mode)
        if anew or key not in self._built:
            self._built.pop(key, None)
            self._built[key] = self._build(arguments, shuffle=self._shuffle and mode is Mode.TRAIN)
        source, has_modes = self._built[key]
        if lacks_mode and not has_modes:
            raise _only_train(mode)
        return source, mode if has_modes else Mode.TRAIN

    def _arguments(self, mode: Mode, batch_size: int | None) -> dict[str, Any]:
        arguments: dict[str, Any] = {"mode": mode} if "mode" in self._parameters else {}
        parameter = self._parameters.get("batch_size")
        if parameter is not None and (batch_size is not None or parameter.default is parameter.empty):
            arguments["batch_size"] = batch_size or DEFAULT_BATCH_SIZE
        return arguments

    def _build(self, arguments: dict[str, Any], *, shuffle: bool) -> tuple[DataSource, bool]:
        call = functools.partial(self.function, **arguments)
        data = call()
        if data is None:
            name = getattr(getattr(self.function, "func", self.function), "__name__", "The function")
            if arguments.get("mode", Mode.TRAIN) is not Mode.TRAIN:
                raise MissingModeError(f"{name} returned no data for the {arguments['mode']} mode.")
            raise DsourceError(f"{name} returned None. Make it return the data set.")
        if isinstance(data, Iterator):
            data = RegeneratedBatches(call, first=data)
        source = _as_source(data, shuffle=shuffle)
        return source, source is data
