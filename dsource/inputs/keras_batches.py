"""NumPy batches in a form that Keras' `fit`, `evaluate` and `predict` take, where there is no tf.data to give them."""

import math
from collections.abc import Callable, Iterator

import keras

from dsource.nest import Element
from dsource.pipeline.python.batches import RegeneratedBatches


class KerasBatches(RegeneratedBatches, keras.utils.PyDataset):
    """Iterating calls `epoch`. Keras asks for batches by number: `draw_rows` gives an epoch's order, for `read`."""

    def __init__(
        self,
        epoch: Callable[[], Iterator[Element]],
        read: Callable[[list[int]], Element],
        draw_rows: Callable[[], Element],
        length: int,
        batch_size: int,
    ) -> None:
        RegeneratedBatches.__init__(self, epoch)
        keras.utils.PyDataset.__init__(self)
        self._read, self._draw_rows, self._length, self._batch_size = read, draw_rows, length, batch_size
        self._rows: Element = None

    @property
    def num_batches(self) -> int:
        return math.ceil(self._length / self._batch_size)

    def __getitem__(self, number: int) -> Element:
        if self._rows is None:
            self._rows = self._draw_rows()
        start = number * self._batch_size
        batch = self._read(self._rows[start : start + self._batch_size].tolist())
        if isinstance(batch, tuple):
            return batch
        return (batch,)

    def on_epoch_end(self) -> None:
        self._rows = None
