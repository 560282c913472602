"""Training metrics have no noise. They may be shown, but must neither be saved nor steer the training."""

import contextlib
import functools
import string
from collections.abc import Callable, Collection, Iterator, Sequence

import keras

from dsource.errors import DsourceError
from dsource.keras_compat import Logs
from dsource.models.privacy.callbacks import is_stock

_HOOKS = ("on_batch_end", "on_train_batch_end", "on_epoch_end", "on_train_end")
_HOOKS_WITHOUT_METRICS = ("on_batch_begin", "on_train_batch_begin", "on_epoch_begin")
_WRITE_LOGS = (keras.callbacks.CSVLogger, keras.callbacks.TensorBoard, keras.callbacks.RemoteMonitor)


class _WatchedLogs(dict):
    """Logs that call `on_read` with the name of each value that is read."""

    def __init__(self, logs: Logs, on_read: Callable[[str], None]) -> None:
        super().__init__(logs)
        self._on_read = on_read

    def __getitem__(self, name: str) -> object:
        self._on_read(name)
        return super().__getitem__(name)

    def __iter__(self) -> Iterator[str]:  # With this, `dict(logs)` and `**logs` read through `__getitem__`.
        return super().__iter__()

    def get(self, name: str, default: object = None) -> object:
        return self[name] if name in self else default  # noqa: SIM401

    def copy(self) -> Logs:
        return dict(self)

    def items(self):  # type: ignore[no-untyped-def]
        return self.copy().items()

    def values(self):  # type: ignore[no-untyped-def]
        return self.copy().values()


class ExactMetrics:
    """Keeps the callbacks of one `fit` from putting exact metrics to any use but showing them.

    `controls` returns all that steers the training, given whether to look at the weights too. `on_steering` is called
    if a callback of the user's changes any of it after it has read an exact metric.
    """

    def __init__(
        self,
        callbacks: Sequence[keras.callbacks.Callback],
        controls: Callable[[bool], object],
        on_steering: Callable[[keras.callbacks.Callback], None],
    ) -> None:
        self._callbacks, self._controls, self._on_steering = callbacks, controls, on_steering
        self._names: set[str] = set()
        self._readers: set[int] = set()

    def add(self, names: Collection[str]) -> None:
        """Take these metrics as exact. Refuse a callback that monitors one."""
        self._names.update(names)
        for callback in self._callbacks:
            monitored = sorted(self._names.intersection(_monitored(callback)))
            if monitored:
                raise DsourceError(
                    f"{type(callback).__name__} acts on {monitored[0]!r}, which is measured on the training data "
                    "without noise, so no epsilon would hold. Have it monitor validation data that is not trained on, "
                    "or leave it out."
                )

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        with contextlib.ExitStack() as restore:
            for callback in self._callbacks:
                if isinstance(callback, _WRITE_LOGS):
                    _wrap_hooks(callback, _HOOKS, self._without_exact, restore)
                elif not is_stock(callback):
                    watch = functools.partial(self._watched, callback)
                    _wrap_hooks(callback, _HOOKS + _HOOKS_WITHOUT_METRICS, watch, restore)
            yield

    def _without_exact(self, hook: Callable[[Logs], None], name: str, logs: Logs) -> None:
        hook({key: value for key, value in logs.items() if key not in self._names})

    def _watched(self, callback: keras.callbacks.Callback, hook: Callable[[Logs], None], name: str, logs: Logs) -> None:
        with_weights = "batch" not in name  # That takes a pass over them.
        before = [self._controls(with_weights)] if id(callback) in self._readers else []

        def on_read(key: str) -> None:
            if key in self._names and not before:
                self._readers.add(id(callback))
                before.append(self._controls(with_weights))

        watched = _WatchedLogs(logs, on_read)
        hook(watched)
        written = {key: value for key, value in dict.items(watched) if logs.get(key) is not value}
        logs.update(written)
        if before:
            if before[0] != self._controls(with_weights):
                self._on_steering(callback)
            self.add(written)


def _monitored(callback: keras.callbacks.Callback) -> list[str]:
    if isinstance(callback, keras.callbacks.TerminateOnNaN):
        return ["loss"]
    monitor = getattr(callback, "monitor", None)
    names = [monitor] if isinstance(monitor, str) else []
    if not isinstance(callback, keras.callbacks.ModelCheckpoint):
        return names
    in_file_name = [name for _, name, _, _ in string.Formatter().parse(str(callback.filepath)) if name]
    if callback.save_best_only:
        return names + in_file_name
    return in_file_name


def _wrap_hooks(
    callback: keras.callbacks.Callback,
    names: Sequence[str],
    around: Callable[[Callable[[Logs], None], str, Logs], None],
    restore: contextlib.ExitStack,
) -> None:
    """Have each hook that does anything go through `around(hook, its name, logs)`, until `restore` closes."""

    def call(hook: Callable[..., None], name: str, *arguments: object, logs: Logs | None = None) -> None:
        numbers = 0 if name == "on_train_end" else 1  # The others get the number of the batch or epoch first.
        logs, *_ = (*arguments[numbers:], logs)  # type: ignore[assignment]
        around(functools.partial(hook, *arguments[:numbers]), name, {} if logs is None else logs)

    attributes = vars(callback)
    for name in names:
        hook = getattr(callback, name)
        if getattr(hook, "__func__", None) is getattr(keras.callbacks.Callback, name):
            continue
        if name in attributes:
            restore.callback(attributes.update, {name: hook})
        else:
            restore.callback(attributes.pop, name)
        attributes[name] = functools.partial(call, hook, name)
