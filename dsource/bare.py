"""A data set that has no source of its own."""

from collections.abc import Sequence
from typing import Any

from dsource import describe, elements, nest
from dsource.dummy import dummy_like
from dsource.errors import MissingModeError, NoRandomAccessError
from dsource.infer import could_be_batch, infer_spec, looks_batched
from dsource.iterables import Batches
from dsource.modes import Mode
from dsource.source import DataSource


def only_train_error(mode: Mode | str) -> MissingModeError:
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
            raise only_train_error(mode)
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
        shapes: list[Any] = [getattr(spec, "shape", None) for spec in nest.flatten(data.element_spec)]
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
