"""The data of a call to `Model.fit`, read as that call would read it."""

import math
from collections.abc import Sequence
from typing import Any

from dsource import elements, nest
from dsource.adapt import as_source
from dsource.bare import BareSource
from dsource.delegate import WithValidation
from dsource.dummy import dummy_like
from dsource.errors import DsourceError
from dsource.infer import infer_spec
from dsource.iterables import AdapterBatches, PyDatasetBatches
from dsource.modes import Mode
from dsource.source import DataSource
from dsource.sources.indexed import checked_indices

_DATA_ARGUMENTS = ("x", "y", "sample_weight", "batch_size", "validation_data", "validation_split")


def read_fit_arguments(arguments: dict[str, Any]) -> tuple[DataSource, int | None, dict[str, Any]]:
    """The source, the batch size if the data is arrays, and the arguments that these two do not stand for."""
    from keras.src.trainers.data_adapters import array_slicing

    x, y, weights, batch_size, validation, split = map(arguments.get, _DATA_ARGUMENTS)
    if x is None:
        raise DsourceError("The script calls fit without data. Pass it as `x`.")
    if split and validation is None:
        (x, y, weights), validation = array_slicing.train_validation_split((x, y, weights), split)
    source = _source(x, y, weights, batch_size, arguments.get("steps_per_epoch"), arguments.get("shuffle", True))
    train_batch_size = source.batch_size if isinstance(source, FitArrays) else None
    if validation is not None:
        size = arguments.get("validation_batch_size") or batch_size
        held_out = _source(*elements.unpack(validation), size, arguments.get("validation_steps"), False)
        source = WithValidation(source, held_out)
    return source, train_batch_size, {k: v for k, v in arguments.items() if k not in _DATA_ARGUMENTS}


def _source(x: Any, y: Any, weights: Any, batch_size: int | None, steps: int | None, shuffle: Any) -> DataSource:
    from keras.src.trainers.data_adapters import array_data_adapter

    if array_data_adapter.can_convert_arrays((x, y, weights)):
        return FitArrays((x, y, weights), batch_size, steps, shuffle)
    if y is not None or weights is not None:
        raise DsourceError(
            f"The script passes fit a {type(x).__name__} with separate labels or weights, which Keras refuses. "
            "Make them all arrays, or have the data set yield them."
        )
    return BareSource(PyDatasetBatches(x, shuffle=bool(shuffle))) if elements.is_py_dataset(x) else as_source(x)


class FitArrays(BareSource):
    """Arrays, batched by Keras' own adapter. With no `batch_size`, they come in the batches that `fit` would make."""

    def __init__(self, arrays: tuple[Any, Any, Any], batch_size: int | None, steps: int | None, shuffle: Any) -> None:
        self._arrays, self._shuffle = arrays, shuffle
        self._length = int(nest.flatten(arrays)[0].shape[0])
        if self._length == 0:
            raise elements.empty_error()
        self.batch_size = batch_size or (math.ceil(self._length / steps) if steps else 32)
        super().__init__(self._adapter(None))

    def get_inputs(self, mode: Mode | str, batch_size: int | None = None) -> Any:
        import keras

        super().get_inputs(mode)
        adapter = self._adapter(batch_size)
        return adapter.get_tf_dataset() if keras.backend.backend() == "tensorflow" else AdapterBatches(adapter)

    def get_input_spec(self, mode: Mode | str, batch_size: int | None = None) -> Any:
        return infer_spec(self.get_inputs(mode, batch_size), batched=True)

    def get_dummy_inputs(self, mode: Mode | str, batch_size: int | None = None) -> Any:
        return dummy_like(elements.peek(self.get_inputs(mode, batch_size))[0])

    def get_epoch_length(self, mode: Mode | str) -> int:
        super().get_inputs(mode)
        return self._length

    def get_examples(self, mode: Mode | str, indices: Sequence[int]) -> Any:
        from keras.src.trainers.data_adapters import array_slicing

        rows = checked_indices(indices, self.get_epoch_length(mode))
        sliceables = array_slicing.convert_to_sliceable(self._arrays, target_backend="numpy")
        return elements.pack(*nest.map_structure(lambda part: part.convert_to_numpy(part[rows]), sliceables))

    def _is_batched(self, mode: Mode, batch_size: int | None, data: Any) -> bool:
        return True

    def _adapter(self, batch_size: int | None) -> Any:
        from keras.src.trainers.data_adapters.array_data_adapter import ArrayDataAdapter

        return ArrayDataAdapter(*self._arrays, batch_size=batch_size or self.batch_size, shuffle=self._shuffle)
