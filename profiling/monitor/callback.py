"""The Keras callback."""

import functools
import inspect
import math
import time
import warnings
from typing import Any

import keras

from dsource.profiling.monitor.dispatch import Overlap, latest_jax_result
from dsource.profiling.monitor.feed import Feed
from dsource.profiling.monitor.ledger import EpochStall, Ledger, find_contention, find_retracing, find_slow_start
from dsource.profiling.monitor.tracing import TraceWatch
from dsource.profiling.reports.record import Finding

# Past the hook, the callback list, `fit` and its traceback filter.
_CALLER_OF_FIT = 6


class StallMonitor(keras.callbacks.Callback):
    """Logs `stall_fraction` each epoch: the share of training time in which the model waited for data.

    Tracing and validation are left out. Where waiting cannot be told from computing, it warns and logs nothing.
    It also warns of retracing from changing shapes, and of slow epoch starts.

    Args:
        synchronize: On JAX and PyTorch, wait for the device after each step. Loading then no longer overlaps with
            computing, which can slow training. PyTorch on an accelerator can be measured only this way.

    Attributes:
        epochs: A record of each epoch of the latest `fit`.
        findings: What it warned of in that `fit`, with the figures up to date.
    """

    def __init__(self, *, synchronize: bool = False) -> None:
        super().__init__()
        self.async_safe = not synchronize
        self.epochs: list[EpochStall] = []
        self.findings: list[Finding] = []
        self._feed: Feed | None = None
        self._retraced_shapes: list[str] = []

    def on_train_begin(self, logs: Any = None) -> None:
        self.epochs, self.findings, self._retraced_shapes, self._feed = [], [], [], None
        model = self.model
        callbacks, epoch_iterator = _parts_of_fit()
        finding = _obstacle(model, callbacks, epoch_iterator)
        if finding:
            self._report(finding)
            return
        # Loggers see only what earlier callbacks added. Keras is looping over this list, its own copy, and moving
        # the current item to the front leaves the rest of that loop as it was.
        if self in callbacks.callbacks:
            callbacks.callbacks.remove(self)
            callbacks.callbacks.insert(0, self)
        overlap = None
        if keras.backend.backend() == "jax" and callbacks._async_train:
            overlap = Overlap(functools.partial(latest_jax_result, model), time.perf_counter)
        self._feed = Feed(TraceWatch(model), overlap, time.perf_counter)
        self._feed.attach(epoch_iterator)

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        """Keras waits for each step if a callback defines this and is not `async_safe`."""

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        if self._feed is None:
            return
        ledger, self._feed.ledger = self._feed.ledger, Ledger()
        self._feed.release()
        self.epochs.append(ledger.close(epoch))
        self._retraced_shapes += ledger.retraced_shapes
        logs["stall_fraction"] = self.epochs[-1].stall_fraction
        if math.isnan(logs["stall_fraction"]):
            cause = f"epoch {epoch + 1} had no whole step without tracing, so its stall_fraction is NaN"
            self._report(_unmeasured(cause, "Train for more steps."))
        self._report(find_retracing(self.epochs, self._retraced_shapes))
        self._report(find_slow_start(ledger, epoch, is_first=len(self.epochs) == 1))
        self._report(find_contention(ledger, epoch))

    def on_train_end(self, logs: Any = None) -> None:
        self._feed = None

    def _report(self, finding: Finding | None) -> None:
        if finding is None:
            return
        others = [known for known in self.findings if known.code != finding.code]
        if len(others) == len(self.findings):
            warnings.warn(f"{finding.message} {finding.fix}", stacklevel=_CALLER_OF_FIT)
        self.findings = [*others, finding]


def _parts_of_fit() -> tuple[Any, Any]:
    """The callback list and the iterator of the running `fit`, which Keras keeps in local variables."""
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code.co_name == "fit":
            callbacks, epoch_iterator = frame.f_locals.get("callbacks"), frame.f_locals.get("epoch_iterator")
            if isinstance(callbacks, keras.callbacks.CallbackList) and hasattr(epoch_iterator, "_enumerate_iterator"):
                return callbacks, epoch_iterator
            break
        frame = frame.f_back
    return None, None


def _obstacle(model: keras.Model, callbacks: Any, epoch_iterator: Any) -> Finding | None:
    """Why waiting cannot be measured in this run, if it cannot."""
    instead = "Run `dsource profile` on the script instead."
    if epoch_iterator is None:
        return _unmeasured("this training loop is not Keras' own Model.fit", "Use dsource.profiling.profile instead.")
    if "_enumerate_iterator" in vars(epoch_iterator):
        return _unmeasured("another StallMonitor is already watching this fit", "Pass only one.")
    if keras.backend.backend() == "torch" and callbacks._async_train:
        if any(parameter.device.type != "cpu" for parameter in model.parameters()):
            cause = "PyTorch computes on the accelerator while the next batch loads"
            return _unmeasured(cause, "Pass StallMonitor(synchronize=True), which gives up that overlap.")
    elif keras.backend.backend() == "tensorflow":
        import tensorflow as tf

        strategy = model.distribute_strategy
        in_one_process = isinstance(strategy, tf.distribute.MirroredStrategy | tf.distribute.OneDeviceStrategy)
        if model.steps_per_execution > 1:
            cause = f"with steps_per_execution={model.steps_per_execution}, batches are fetched inside the graph"
            return _unmeasured(cause, "Compile with steps_per_execution=1 to measure.")
        if model._distribute_strategy is not None and not in_one_process:
            return _unmeasured(f"under {type(strategy).__name__}, fetching a batch involves other machines", instead)
        if not tf.config.experimental.get_synchronous_execution():
            return _unmeasured("TensorFlow's eager execution is asynchronous", instead)
        if "one_step_on_data" not in getattr(getattr(model.train_function, "__code__", None), "co_freevars", ()):
            return _unmeasured("the model has a train function of its own", instead)
    return None


def _unmeasured(cause: str, fix: str) -> Finding:
    return Finding(code="not-measured", message=f"StallMonitor cannot measure the wait for data: {cause}.", fix=fix)
