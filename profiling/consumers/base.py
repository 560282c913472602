"""The duties of a consumer."""

import abc
import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

from dsource.errors import DsourceError
from dsource.explain import explain


def misfit(error: Exception) -> DsourceError:
    """For an error in a step, as opposed to one in the pipeline."""
    return DsourceError(f"The model does not fit the data. {explain(error)}")


class Consumer(abc.ABC):
    name: str
    backend: str | None = None
    device: str | None = None  # such as `gpu:0`
    has_own_memory = False  # whether batches must be copied to the device

    @abc.abstractmethod
    def step(self, batch: Any) -> None:
        """Start one step. It may still be running on return, but the one before it is done."""

    def synchronize(self) -> None:  # noqa: B027
        """Wait until the device has finished all that was started."""

    def on_host(self, batch: Any) -> Any:
        """A NumPy batch in the form in which a pipeline would deliver it."""
        return batch

    def uncopied(self, batch: Any) -> Any:
        """A batch from `on_host` as if it were new, so that it has to be copied to the device again."""
        return batch

    def place(self, batch: Any) -> Any:
        """A batch from `on_host`, on the device."""
        return batch

    def wait_for(self, batch: Any) -> None:
        """Wait until a batch from `place` has arrived."""
        self.synchronize()

    def feed(self, batches: Iterable[Any]) -> Iterable[Any]:
        """`batches`, read the way that `fit` would read them."""
        return batches

    def fetch(self, iterator: Iterator[Any]) -> Any:
        return next(iterator)

    def borrowing(self) -> contextlib.AbstractContextManager[object]:
        """Steps are taken only inside this block, on one thread, and it undoes their effects."""
        return contextlib.nullcontext()

    def peak_bytes(self) -> int | None:
        return None
