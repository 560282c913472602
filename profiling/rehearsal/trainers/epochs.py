"""What the watchers of trainers share whose one call runs a loop over epochs."""

from collections.abc import Callable

from dsource.profiling.rehearsal.record import Loop
from dsource.profiling.rehearsal.rehearsal import Rehearsal


class EpochsWatcher:
    """A subclass opens `_epochs` when the first epoch begins."""

    def __init__(self, rehearsal: Rehearsal) -> None:
        self._rehearsal, self._timeline = rehearsal, rehearsal.timeline
        self._epochs: Loop | None = None

    def _run_training(self, train: Callable[[], object], weights: object) -> object:
        """Return `train()`, and close its epochs however it ends."""
        if not self._rehearsal.is_watching():
            return train()
        self._rehearsal.before_training(weights)
        self._epochs = None
        try:
            result = train()
        except Exception as error:
            self._close_epochs(error)
            raise
        self._close_epochs(None)
        return result

    def _close_batches(self) -> None:
        inner = self._timeline.loop
        if inner and inner is not self._epochs:
            self._rehearsal.close_loop(inner)

    def _close_epochs(self, error: Exception | None) -> None:
        if self._epochs:
            self._rehearsal.close_loop(self._epochs, error)
