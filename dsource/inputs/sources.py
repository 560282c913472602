"""What counts as data, and which source holds each of its modes."""

import abc
import functools
import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Protocol, TypeVar, runtime_checkable

from dsource import elements, keras_compat, nest
from dsource.errors import DsourceError, MissingModeError
from dsource.infer import looks_batched
from dsource.inputs.arrays import DEFAULT_BATCH_SIZE, Arrays, fit_batch_size, require_train
from dsource.modes import Mode
from dsource.nest import Element, Specs
from dsource.pipeline.python.batches import as_batches
from dsource.pipeline.tfdata.hooks import undistributed
from dsource.spec import Spec, as_specs

Method = TypeVar("Method", bound=Callable[..., object])
_DATA_ARGUMENTS = ("x", "y", "sample_weight", "batch_size", "validation_data", "validation_split")


@runtime_checkable
class Source(Protocol):
    """Data with modes. Of the other methods of `DataSource`, it has those for which `own_method` finds one."""

    def get_inputs(self, mode: Mode | str, batch_size: int | None = None) -> Iterable[Element]: ...


def derived(method: Method) -> Method:
    """Mark a default method of `DataSource`, which knows no more than `get_inputs` tells."""
    method.is_derived = True  # type: ignore[attr-defined]
    return method


def own_method(source: Source, name: str) -> Callable[..., Any] | None:
    """Return the source's method of this name, unless it has none or only the default."""
    method = getattr(source, name, None)
    if getattr(method, "is_derived", False):
        return None
    return method


def declared_spec(source: Source, mode: Mode, batch_size: int | None = None) -> Specs | None:
    """Return the nest of Spec that a source promises, or None if its specs are only inferred."""
    get_spec = own_method(source, "get_input_spec")
    if getattr(source, "example_spec", None) is not None:
        get_spec = getattr(source, "get_input_spec", None)
    if get_spec is None:
        return None
    specs = as_specs(get_spec(mode, batch_size))
    # An override that ignores `batch_size` describes one example, unless its shapes show a batch.
    if batch_size and not looks_batched(specs) and specs == as_specs(get_spec(mode, None)):
        return nest.map_structure(Spec.batched, specs)
    return specs


class BareData:
    """One data set as the train mode. It keeps its own batches, whatever size is asked for."""

    def __init__(self, data: Iterable[Element]) -> None:
        self.data = data

    def get_inputs(self, mode: Mode | str, batch_size: int | None = None) -> Iterable[Element]:
        require_train(mode)
        return self.data


class Delegate(abc.ABC):
    """Stands for other sources, one for each mode."""

    @abc.abstractmethod
    def choose(self, mode: Mode, batch_size: int | None) -> tuple[Source, Mode]:
        """Return the source, and which of its own modes to read."""

    def get_inputs(self, mode: Mode | str, batch_size: int | None = None) -> Iterable[Element]:
        source, mode = self.choose(Mode(mode), batch_size)
        return source.get_inputs(mode, batch_size)


class WithValidation(Delegate):
    """Two sources, the second of which is the eval mode."""

    def __init__(self, train: Source, validation: Source) -> None:
        self._train, self._validation = train, validation

    def choose(self, mode: Mode, batch_size: int | None) -> tuple[Source, Mode]:
        if mode is Mode.EVAL:
            return self._validation, Mode.TRAIN
        return self._train, mode


class BuiltByFunction(Delegate):
    """A function that builds the data. It is called once for each `mode` and `batch_size`, if it takes them."""

    def __init__(self, function: Callable[..., object], *, shuffle: bool) -> None:
        self.function = function
        self._shuffle = shuffle
        self._parameters = inspect.signature(function).parameters
        self._built: dict[tuple[object, ...], tuple[Source, bool]] = {}

    def choose(self, mode: Mode, batch_size: int | None) -> tuple[Source, Mode]:
        arguments = self._arguments(mode, batch_size)
        if "mode" not in arguments and any(not has_modes for _, has_modes in self._built.values()):
            require_train(mode)
        key = tuple(arguments.items())
        if key not in self._built:
            self._built[key] = self._build(arguments, mode)
        source, has_modes = self._built[key]
        if has_modes:
            return source, mode
        if "mode" not in arguments:
            require_train(mode)
        return source, Mode.TRAIN

    def _arguments(self, mode: Mode, batch_size: int | None) -> dict[str, object]:
        arguments: dict[str, object] = {}
        if "mode" in self._parameters:
            arguments["mode"] = mode
        parameter = self._parameters.get("batch_size")
        if parameter is not None and (batch_size is not None or parameter.default is parameter.empty):
            arguments["batch_size"] = batch_size or DEFAULT_BATCH_SIZE
        return arguments

    def _build(self, arguments: dict[str, object], mode: Mode) -> tuple[Source, bool]:
        """Return the function's data as a source, and whether it was one already."""
        call: Callable[[], Any] = functools.partial(self.function, **arguments)
        name = getattr(getattr(self.function, "func", self.function), "__name__", "The function")
        is_train = arguments.get("mode", Mode.TRAIN) is Mode.TRAIN
        try:
            data = call()
        except SystemExit as stop:
            raise DsourceError(f"{name} called sys.exit({stop.code!r}). Make it return the data set.") from stop
        if data is None and not is_train:
            raise MissingModeError(f"{name} returned no data for the {mode} mode.")
        if data is None:
            raise DsourceError(f"{name} returned None. Make it return the data set.")
        source = _as_source(data, shuffle=self._shuffle and is_train, make_again=call)
        return source, source is data


def as_source(data: object, *, validation_data: object = None) -> Source:
    """Return a source as it is, or one for a source's class, a data set, arrays, or a function that returns any.

    Bare data is the `train` mode, and `validation_data` is the `eval` mode.
    """
    source = _as_source(data, shuffle=True)
    if validation_data is None:
        return source
    return WithValidation(source, _as_source(validation_data, shuffle=False))


def _as_source(data: Any, *, shuffle: bool, make_again: Callable[[], Iterable[Element]] | None = None) -> Source:
    data = undistributed(data)
    is_class = inspect.isclass(data)
    if isinstance(data, Source):
        return data() if is_class else data  # type: ignore[operator]
    if elements.is_tf_dataset(data):
        return BareData(data)
    if _is_arrays(data):
        return Arrays(data, shuffle=shuffle)
    if isinstance(data, tuple | list) and any(map(_is_data_set, data[:3])):
        raise DsourceError(
            f"Got a {type(data).__name__} of {len(data)} data sets where one was expected. Give one, or a function "
            "with a `mode` parameter that returns the one for 'train' or 'eval'."
        )
    is_iterable = isinstance(data, Iterable) and not is_class and not isinstance(data, str | bytes | Mapping)
    if is_iterable or elements.is_py_dataset(data):
        return BareData(as_batches(data, shuffle=shuffle, make_again=make_again))
    if callable(data) and not elements.is_a(data, "keras", "Layer"):
        return BuiltByFunction(data, shuffle=shuffle)
    found = "None" if data is None else f"a {type(data).__name__}"
    raise DsourceError(
        f"Cannot read {found} as data. Give a DataSource, a tf.data.Dataset, a Keras PyDataset, an iterable of "
        "batches, a tuple of arrays, or a function that returns one of them."
    )


def _is_arrays(data: object) -> bool:
    """Whole arrays come bare, or in tuples and dicts. A list of arrays is a list of batches."""
    if isinstance(data, list) or (isinstance(data, tuple) and any(isinstance(part, tuple) for part in data[1:])):
        return False
    leaves = nest.flatten(data)
    return bool(leaves) and all(hasattr(leaf, "__array__") and not inspect.isclass(leaf) for leaf in leaves)


def _is_data_set(value: object) -> bool:
    return isinstance(value, Source) or elements.is_tf_dataset(value) or elements.is_py_dataset(value)


def read_fit_arguments(arguments: Mapping[str, Any]) -> tuple[Source, int | None, dict[str, Any]]:
    """Return the data of a call to `fit` as a source, its batch size if it is arrays, and the other arguments."""
    x, y, weights, batch_size, validation, split = map(arguments.get, _DATA_ARGUMENTS)
    if x is None:
        raise DsourceError("The script calls fit without data. Pass it as `x`.")
    train = (x, y, weights)
    if split and validation is None:
        train, validation = keras_compat.split_for_validation(train, split)
    source = _fit_source(train, batch_size, arguments.get("steps_per_epoch"), arguments.get("shuffle", True))
    train_batch_size = fit_batch_size(source)
    if validation is not None:
        size = arguments.get("validation_batch_size") or batch_size
        held_out = _fit_source(elements.unpack(validation), size, arguments.get("validation_steps"), shuffle=False)
        source = WithValidation(source, held_out)
    others = {name: value for name, value in arguments.items() if name not in _DATA_ARGUMENTS}
    return source, train_batch_size, others


def _fit_source(data: Element, batch_size: int | None, steps: int | None, shuffle: bool | str) -> Source:
    if keras_compat.are_arrays(data):
        return Arrays.of_fit(data, batch_size=batch_size, steps=steps, shuffle=shuffle)
    x, y, weights = data
    if y is not None or weights is not None:
        raise DsourceError(
            f"The script passes fit a {type(x).__name__} with separate labels or weights, which Keras refuses. "
            "Make them all arrays, or have the data set yield them."
        )
    return _as_source(x, shuffle=bool(shuffle))
