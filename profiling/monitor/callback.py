"""The Keras callback."""

import functools
import math
import time
import warnings

import keras

from dsource import keras_compat
from dsource.errors import DsourceError
from dsource.keras_compat import Logs, RunningFit
from dsource.profiling.monitor.feed import Feed, TensorFlowFeed, TraceWatch
from dsource.profiling.monitor.ledger import EpochStall, Ledger, find_contention, find_retracing, find_slow_start
from dsource.profiling.monitor.overlap import Overlap, QueuedCudaWork, latest_jax_result, torch_accelerators
from dsource.profiling.reports.record import Finding

# Past the hook, the callback list, `fit` and its traceback filter.
_CALLER_OF_FIT = 6


class StallMonitor(keras.callbacks.Callback):
    """Logs `stall_fraction` each epoch: the share of training time in which the model waited for data.

    Tracing and validation are left out. Where waiting cannot be told from computing, it warns and logs nothing.
    It also warns of retracing from changing shapes, and of slow epoch starts.

    Args:
        synchronize: On JAX and PyTorch, wait for the device after each step. Loading then no longer overlaps with
            computing, which can slow training. PyTorch on an accelerator other than CUDA needs it.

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

    def set_model(self, model: keras.Model) -> None:
        if not isinstance(model, keras.Model | None):
            raise DsourceError(f"StallMonitor watches a keras.Model, not a {keras_compat.type_name(model)}.")
        super().set_model(model)

    def on_train_begin(self, logs: Logs | None = None) -> None:
        self.epochs, self.findings, self._retraced_shapes, self._feed = [], [], [], None
        fit = keras_compat.running_fit()
        if fit is None:
            cause = f"this training loop is not Keras' own Model.fit, or Keras {keras.__version__} has changed that"
            self._report(_unmeasured(cause, "Use dsource.profiling.profile instead."))
            return
        try:
            obstacle = _find_obstacle(self.model, fit)
        except keras_compat.MissingPartError as error:
            obstacle = _unmeasured("a part of Keras is missing", str(error))
        if obstacle:
            self._report(obstacle)
            return
        # Loggers see only what earlier callbacks added. Keras is looping over this list, its own copy, and moving
        # the current item to the front leaves the rest of that loop as it was.
        callbacks = fit.callbacks.callbacks
        if self in callbacks:
            callbacks.remove(self)
            callbacks.insert(0, self)
        self._feed = _make_feed(self.model, fit)
        fit.intercept_epochs(self._feed.epoch)

    def on_train_batch_end(self, batch: int, logs: Logs | None = None) -> None:
        """Keras waits for each step if a callback defines this and is not `async_safe`."""

    def on_epoch_end(self, epoch: int, logs: Logs | None = None) -> None:
        if self._feed is None:
            return
        ledger, self._feed.ledger = self._feed.ledger, Ledger()
        self._feed.release()
        self.epochs.append(ledger.close(epoch))
        self._retraced_shapes += ledger.retraced_shapes
        if logs is not None:
            logs["stall_fraction"] = self.epochs[-1].stall_fraction
        if math.isnan(self.epochs[-1].stall_fraction):
            cause = f"epoch {epoch + 1} had no whole step without tracing, so its stall_fraction is NaN"
            self._report(_unmeasured(cause, "Train for more steps."))
        self._report(find_retracing(self.epochs, self._retraced_shapes))
        self._report(find_slow_start(ledger, epoch, is_first=len(self.epochs) == 1))
        self._report(find_contention(ledger, epoch))

    def on_train_end(self, logs: Logs | None = None) -> None:
        self._feed = None

    def _report(self, finding: Finding | None) -> None:
        """Keep the latest finding of each code, and warn of the first."""
        if finding is None:
            return
        others = [known for known in self.findings if known.code != finding.code]
        if len(others) == len(self.findings):
            warnings.warn(f"{finding.message} {finding.fix}", stacklevel=_CALLER_OF_FIT)
        self.findings = [*others, finding]


def _make_feed(model: keras.Model, fit: RunningFit) -> Feed:
    backend, clock = keras.backend.backend(), time.perf_counter
    if backend == "tensorflow":
        return TensorFlowFeed(TraceWatch(model), clock, functools.partial(keras_compat.trace_as_fit_would, model))
    overlap = None
    if fit.runs_ahead_of_device and backend == "jax":
        overlap = Overlap(functools.partial(latest_jax_result, model), clock)
    elif fit.runs_ahead_of_device and backend == "torch" and (gpus := torch_accelerators(model)):
        overlap = Overlap(functools.partial(QueuedCudaWork, gpus), clock)
    return Feed(TraceWatch(model), overlap, clock)


def _find_obstacle(model: keras.Model, fit: RunningFit) -> Finding | None:
    """Return why waiting cannot be measured in this run, if it cannot."""
    instead = "Run `dsource profile` on the script instead."
    if fit.is_intercepted:
        return _unmeasured("another StallMonitor is already watching this fit", "Pass only one.")
    if keras.backend.backend() == "torch" and fit.runs_ahead_of_device:
        if any(device.type != "cuda" for device in torch_accelerators(model)):
            cause = "PyTorch computes on the accelerator while the next batch loads"
            return _unmeasured(cause, "Pass StallMonitor(synchronize=True), which gives up that overlap.")
    elif keras.backend.backend() == "tensorflow":
        import tensorflow as tf

        strategy = keras_compat.own_strategy(model)
        in_one_process = isinstance(strategy, tf.distribute.MirroredStrategy | tf.distribute.OneDeviceStrategy)
        if model.steps_per_execution > 1:
            cause = f"with steps_per_execution={model.steps_per_execution}, batches are fetched inside the graph"
            return _unmeasured(cause, "Compile with steps_per_execution=1 to measure.")
        if strategy is not None and not in_one_process:
            return _unmeasured(f"under {type(strategy).__name__}, fetching a batch involves other machines", instead)
        if not tf.config.experimental.get_synchronous_execution():
            return _unmeasured("TensorFlow's eager execution is asynchronous", instead)
        if not keras_compat.has_stock_train_function(model):
            return _unmeasured("the model has a train function of its own", instead)
    return None


def _unmeasured(cause: str, fix: str) -> Finding:
    return Finding(code="not-measured", message=f"StallMonitor cannot measure the wait for data: {cause}.", fix=fix)
