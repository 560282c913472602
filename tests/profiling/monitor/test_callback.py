"""Real fits on whichever backend Keras runs. Time is faked, so that only the data and the tests move the clock."""

import csv
import importlib.util
import os
import subprocess
import sys
import time

import keras
import numpy as np
import pytest

from dsource import DsourceError, keras_compat
from dsource.profiling import StallMonitor

BACKEND = keras.backend.backend()
on_tensorflow = pytest.mark.skipif(BACKEND != "tensorflow", reason="is about the TensorFlow backend")


class Clock:
    now = 0.0

    def perf_counter(self):
        return self.now


@pytest.fixture
def clock(monkeypatch):
    clock = Clock()
    monkeypatch.setattr("dsource.profiling.monitor.callback.time", clock)
    return clock


class Work(keras.callbacks.Callback):
    """Makes each training step take one second, and each validation step a hundred."""

    def __init__(self, clock):
        super().__init__()
        self.clock = clock

    def on_train_batch_end(self, batch, logs=None):
        self.clock.now += 1

    def on_test_batch_end(self, batch, logs=None):
        self.clock.now += 100


class Batches(keras.utils.PyDataset):
    def __init__(self, lengths=(3,) * 6, clock=None, between_epochs=0):
        super().__init__()
        self.lengths, self.clock, self.between_epochs = lengths, clock, between_epochs

    def __len__(self):
        return len(self.lengths)

    def __getitem__(self, index):
        return np.ones((4, self.lengths[index], 2), "float32"), np.ones((4, 1), "float32")

    def on_epoch_end(self):
        if self.clock:
            self.clock.now += self.between_epochs


def network(**options):
    model = keras.Sequential([keras.Input((None, 2)), keras.layers.GlobalAveragePooling1D(), keras.layers.Dense(1)])
    model.compile("sgd", "mse", **options)
    return model


@pytest.fixture(scope="module")
def model():
    return network()


def fit(model, data, *callbacks, epochs=2, **options):
    return model.fit(data, epochs=epochs, verbose=0, shuffle=False, callbacks=list(callbacks), **options).history


def test_it_logs_waiting_and_leaves_out_validation(model, clock):
    data = Batches(clock=clock, between_epochs=2)
    history = fit(model, data, StallMonitor(), Work(clock), validation_data=Batches())
    assert history["stall_fraction"] == [2 / 8, 2 / 8]


def test_the_wait_for_each_batch_is_counted(model):
    class Slow(Batches):
        def __getitem__(self, index):
            time.sleep(0.02)
            return super().__getitem__(index)

    class Marks(keras.callbacks.Callback):
        def on_epoch_begin(self, epoch, logs=None):
            self.began = time.perf_counter()

        def on_epoch_end(self, epoch, logs=None):
            self.seconds = time.perf_counter() - self.began

    data = Slow()
    if BACKEND == "tensorflow":
        import tensorflow as tf

        spec = tf.TensorSpec((4, 3, 2)), tf.TensorSpec((4, 1))
        options = tf.data.Options()
        options.experimental_optimization.inject_prefetch = False
        data = tf.data.Dataset.from_generator(lambda: map(Slow().__getitem__, range(6)), output_signature=spec)
        data = data.with_options(options)
    monitor, marks = StallMonitor(synchronize=True), Marks()
    fit(model, data, monitor, marks)
    assert monitor.epochs[1].steps == 6
    assert 6 * 0.02 <= monitor.epochs[1].waiting_seconds < marks.seconds


def test_loggers_listed_before_it_see_the_fraction(model, clock, tmp_path):
    begun = []
    later = keras.callbacks.LambdaCallback(on_train_begin=begun.append)
    callbacks = [keras.callbacks.CSVLogger(tmp_path / "log.csv"), Work(clock), StallMonitor(), later]
    given = list(callbacks)
    model.fit(Batches(clock=clock, between_epochs=2), epochs=2, verbose=0, callbacks=callbacks)
    rows = csv.DictReader((tmp_path / "log.csv").read_text().splitlines())
    assert [row["stall_fraction"] for row in rows] == ["0.25", "0.25"]
    assert callbacks == given
    assert len(begun) == 1


def test_training_is_unchanged(model):
    start = model.get_weights()
    plain = fit(model, Batches())["loss"]
    model.set_weights(start)
    assert fit(model, Batches(), StallMonitor())["loss"] == plain


def test_the_model_is_as_it_was_after_an_error_and_a_second_fit_starts_afresh(model):
    def fail(batch, logs):
        if batch == 2:
            raise KeyboardInterrupt

    fit(model, Batches())
    function, attributes, monitor = model.train_function, set(vars(model)), StallMonitor()
    with pytest.raises(KeyboardInterrupt):
        fit(model, Batches(), monitor, keras.callbacks.LambdaCallback(on_train_batch_begin=fail))
    assert model.train_function is function
    assert set(vars(model)) - {"_eval_epoch_iterator"} == attributes - {"_eval_epoch_iterator"}
    assert "stall_fraction" not in fit(model, Batches())
    for _ in range(2):
        fit(model, Batches(), monitor)
        assert [epoch.steps for epoch in monitor.epochs] == [6, 6]


def test_an_epoch_that_a_callback_cuts_short_is_logged(model, clock):
    def stop(batch, logs):
        model.stop_training = batch == 3

    history = fit(model, Batches(), StallMonitor(), Work(clock), keras.callbacks.LambdaCallback(on_batch_end=stop))
    assert history["stall_fraction"] == [0]


def test_a_slow_epoch_start_is_warned_of_once(model, clock):
    monitor = StallMonitor()
    with pytest.warns(UserWarning, match="waited 30 s for the data to start") as caught:
        fit(model, Batches(clock=clock, between_epochs=30), monitor, Work(clock), epochs=3)
    assert [warning.category for warning in caught].count(UserWarning) == 1
    assert [finding.code for finding in monitor.findings] == ["slow-epoch-start"]


@pytest.mark.skipif(BACKEND == "torch", reason="PyTorch does not compile by default")
def test_compiling_for_each_shape_is_reported():
    monitor = StallMonitor()
    with pytest.warns(UserWarning, match=r"again 2 times .* \(4, 4, 2\)"):
        fit(network(jit_compile=True), Batches((3, 4, 5, 3, 4, 5)), monitor)
    assert [epoch.retraces for epoch in monitor.epochs] == [2, 0]


@on_tensorflow
def test_shapes_that_tensorflow_stops_retracing_for_are_counted_as_it_traces():
    monitor, unwatched = StallMonitor(), network(jit_compile=False)
    fit(unwatched, Batches((3, 4, 5, 6, 7, 8)))
    traces = keras_compat.tracing_counter(unwatched)()
    assert traces in (1, 2)  # Older versions of Keras trace once, for the data set's spec.
    fit(network(jit_compile=False), Batches((3, 4, 5, 6, 7, 8)), monitor)
    assert [epoch.retraces for epoch in monitor.epochs] == [traces - 1, 0]
    assert "retracing" not in [finding.code for finding in monitor.findings]


def test_an_epoch_of_one_step_logs_no_number_at_first(model):
    with pytest.warns(UserWarning, match="no whole step without tracing"):
        first, second = fit(model, Batches((3,)), StallMonitor())["stall_fraction"]
    assert np.isnan(first)
    assert 0 <= second <= 1


@on_tensorflow
def test_several_steps_per_execution_cannot_be_measured():
    with pytest.warns(UserWarning, match="cannot measure.*steps_per_execution=2"):
        assert "stall_fraction" not in fit(network(steps_per_execution=2), Batches(), StallMonitor())


@pytest.mark.skipif(BACKEND == "tensorflow", reason="TensorFlow fetches those batches inside the graph")
def test_several_steps_per_execution_are_measured_where_python_fetches(clock):
    data = Batches(clock=clock, between_epochs=1)
    assert fit(network(steps_per_execution=2), data, StallMonitor(), Work(clock))["stall_fraction"] == [0.25, 0.25]


@on_tensorflow
def test_mirrored_replicas_are_measured(clock):
    import tensorflow as tf

    with tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"]).scope():
        model = network()
    history = fit(model, Batches(clock=clock, between_epochs=2), StallMonitor(), Work(clock))
    assert history["stall_fraction"] == [0.25, 0.25]


@pytest.mark.skipif(BACKEND != "torch", reason="is about the PyTorch backend")
def test_waiting_behind_queued_cuda_work_is_no_stall(model, clock, monkeypatch):
    class Stream:
        """Its work never ends unless the host waits for it, and every batch takes a second to load."""

        is_done = False

        def record_event(self):
            return self

        def query(self):
            return self.is_done

        def synchronize(self):
            self.is_done = True

    class Slow(Batches):
        def __getitem__(self, index):
            clock.now += 1
            return super().__getitem__(index)

    import torch

    monkeypatch.setattr("dsource.profiling.monitor.callback.torch_accelerators", lambda _: {torch.device("cuda")})
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: Stream())
    queued, synchronized = StallMonitor(), StallMonitor(synchronize=True)
    for monitor in (queued, synchronized):
        fit(model, Slow((3,) * 30), monitor)
    assert synchronized.epochs[1].waiting_seconds == 30
    assert queued.epochs[1].waiting_seconds <= 2


def test_a_model_of_keras_2_is_refused_by_name():
    model = type("Sequential", (), {"__module__": "tf_keras.src.engine.sequential"})()
    with pytest.raises(DsourceError, match="Sequential of Keras 2"):
        StallMonitor().set_model(model)


def test_a_second_monitor_stands_down_at_the_user_s_line(model, clock):
    with pytest.warns(UserWarning, match="already watching") as caught:
        assert fit(model, Batches(), StallMonitor(), StallMonitor(), Work(clock))["stall_fraction"] == [0, 0]
    assert caught.pop(UserWarning).filename == __file__


def test_a_loop_of_ones_own_cannot_be_measured(model):
    callbacks, logs = keras.callbacks.CallbackList([StallMonitor()], model=model), {}
    with pytest.warns(UserWarning, match="not Keras' own Model.fit"):
        callbacks.on_train_begin()
    callbacks.callbacks[0].on_epoch_end(0, logs)
    callbacks.on_train_end()
    assert logs == {}


@on_tensorflow
@pytest.mark.parametrize("backend", ["jax", "torch"])
def test_other_backends(backend):
    if not importlib.util.find_spec(backend):
        pytest.skip(f"needs {backend}")
    command = [sys.executable, "-m", "pytest", "-q", "--noconftest", "-p", "no:cacheprovider", __file__]
    command += ["-k", "waiting or each_batch or after_an_error or each_shape or python_fetches"]
    run = subprocess.run(command, env={**os.environ, "KERAS_BACKEND": backend}, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout
