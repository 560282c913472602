"""Any kind of data as a DataSource."""

import functools
import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from dsource import elements, nest
from dsource.bare import BareSource, only_train_error
from dsource.delegate import Delegate, WithValidation
from dsource.errors import DsourceError, MissingModeError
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
            raise only_train_error(mode)
        if anew or key not in self._built:
            self._built.pop(key, None)
            self._built[key] = self._build(arguments, shuffle=self._shuffle and mode is Mode.TRAIN)
        source, has_modes = self._built[key]
        if lacks_mode and not has_modes:
            raise only_train_error(mode)
        return source, mode if has_modes else Mode.TRAIN

    def _arguments(self, mode: Mode, batch_size: int | None) -> dict[str, Any]:
        arguments: dict[str, Any] = {"mode": mode} if "mode" in self._parameters else {}
        parameter = self._parameters.get("batch_size")
        if parameter is not None and (batch_size is not None or parameter.default is parameter.empty):
            arguments["batch_size"] = batch_size or DEFAULT_BATCH_SIZE
        return arguments

    def _build(self, arguments: dict[str, Any], *, shuffle: bool) -> tuple[DataSource, bool]:
        call = functools.partial(self.function, **arguments)
        name = getattr(getattr(self.function, "func", self.function), "__name__", "The function")
        try:
            data = call()
        except SystemExit as stop:
            raise DsourceError(f"{name} called sys.exit({stop.code!r}). Make it return the data set.") from stop
        if data is None:
            if arguments.get("mode", Mode.TRAIN) is not Mode.TRAIN:
                raise MissingModeError(f"{name} returned no data for the {arguments['mode']} mode.")
            raise DsourceError(f"{name} returned None. Make it return the data set.")
        if isinstance(data, Iterator):
            data = RegeneratedBatches(call, first=data)
        source = _as_source(data, shuffle=shuffle)
        return source, source is data
