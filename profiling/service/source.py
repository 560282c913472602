"""A source whose batches come from the workers of a tf.data service."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from dsource import elements
from dsource.adapt import Delegate
from dsource.errors import DsourceError
from dsource.modes import Mode
from dsource.source import DataSource

if TYPE_CHECKING:
    from dsource.profiling.service.health import Service

NOT_PRIVATE = (
    "Private training draws its own batches, which its guarantee rests on, so it cannot read from the tf.data "
    "service. Leave out --service and --workers."
)


class ServedSource(Delegate):
    """`local`, except that the Dataset of one mode is read through `read`."""

    def __init__(self, local: DataSource, mode: Mode | str, service: "Service", read: Callable[[Any], Any]) -> None:
        self.local = local
        self.service = service
        self._mode = Mode(mode)
        self.read = read
        self._served: dict[int | None, Any] = {}

    def resolve(self, mode: Mode, batch_size: int | None = None, *, anew: bool = False) -> tuple[DataSource, Mode]:
        return self.local, mode

    def get_inputs(self, mode: Mode | str, batch_size: int | None = None) -> Any:
        if Mode(mode) is not self._mode:
            return self.local.get_inputs(mode, batch_size)
        # A dispatcher never forgets a data set, and one that holds arrays is large.
        if batch_size not in self._served:
            self._served[batch_size] = self.read(self.portable_inputs(batch_size))
        return self._served[batch_size]

    def portable_inputs(self, batch_size: int | None) -> Any:
        """The Dataset that the workers run. A ready-made source that reads through Python may have another."""
        build = getattr(self.local, "_streamed_inputs", self.local.get_inputs)
        return require_dataset(build(self._mode, batch_size))

    def get_examples(self, mode: Mode | str, indices: Sequence[int]) -> Any:
        # Not NoRandomAccessError, on which private training would fall back to the service's batches.
        raise DsourceError(NOT_PRIVATE)


def require_dataset(data: Any) -> Any:
    if not elements.is_tf_dataset(data):
        raise DsourceError(
            "The tf.data service runs only a tf.data.Dataset, and this source yields its batches from Python. "
            "Build it with tf.data, or leave out --service and --workers."
        )
    return data
