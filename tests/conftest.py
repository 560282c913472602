import gc
import importlib.util
import os
import random
import sys
import threading
import time
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from hypothesis import HealthCheck, settings

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
os.environ.setdefault("MPLBACKEND", "agg")

if importlib.util.find_spec("tensorflow"):
    import tensorflow as tf

    # CPU:1 stands in for an accelerator or a second replica. It must exist before TensorFlow runs anything.
    tf.config.set_logical_device_configuration(
        tf.config.list_physical_devices("CPU")[0], [tf.config.LogicalDeviceConfiguration()] * 2
    )

if os.environ.get("DSOURCE_TEST_XLA"):
    import keras
    from keras.src.trainers.trainer import model_supports_jit

    # What jit_compile="auto" means on a machine with a GPU.
    keras.Model._resolve_auto_jit_compile = lambda model: not model._distribute_strategy and model_supports_jit(model)

    from dsource.models.tensorflow.engine import Engine

    def plan_with_xla(engine, network, *arguments, plan=Engine.__init__, **options):
        """So that the tests of each rule, which call per_example_gradients, compile it too."""
        plan(engine, network, *arguments, **{"jit_compile": model_supports_jit(network.model), **options})

    Engine.__init__ = plan_with_xla

settings.register_profile(
    "quick", derandomize=True, database=None, deadline=None, max_examples=15, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup():
    """Start each test with the same seeds, and with the garbage collector blind to all that came before it.

    A full collection of the frameworks' millions of objects stops every thread for seconds, and so can deleting an
    earlier test's iterator. The product's searches of the heap get quicker too.
    """
    gc.enable()  # A script that was suspended inside `timeit` has left it off.
    if gc.collect():
        gc.collect()  # Finalizers let go of more.
    gc.freeze()
    random.seed(0)  # Keras seeds its initializers from it.
    np.random.seed(0)
    if sys.modules.get("torch"):
        sys.modules["torch"].default_generator.manual_seed(0)


def pytest_unconfigure():
    gc.unfreeze()  # Python's shutdown relies on collecting the modules.


@pytest.fixture
def hold_timeouts(monkeypatch):
    """Return a function that lets the reader's timeouts run only while `is_due()` is true.

    A short timeout would otherwise also end the healthy reading before a planted stall, on a busy machine.
    """
    from dsource import reading

    def hold(is_due, wait=reading.wait):
        patience_ends = time.monotonic() + 120  # If the stall never comes, the test still ends.

        def tick(futures, seconds):
            while True:
                was_due = is_due()
                outcome = wait(futures, seconds)
                if outcome.done or was_due or time.monotonic() > patience_ends:
                    return outcome

        monkeypatch.setattr(reading, "wait", tick)

    return hold


@pytest.fixture
def release(hold_timeouts):
    """An event that is set after the test. Timeouts start to run once something waits for it."""
    event = mock.Mock(wraps=threading.Event())
    wait = event.wait
    hold_timeouts(lambda: wait.called)
    yield event
    event.set()


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Keeps the demo's files out of the user's own cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session", autouse=True)
def train_in_this_process():
    """A command that a test calls has no keeper, and so only the weakest guard. Those that it starts get the best."""
    from dsource.cli.guard.protection import Guard

    with mock.patch.object(Guard, "allows_training", True), mock.patch("dsource.cli.guard.protection._WEAKER", {}):
        yield


@pytest.fixture(autouse=True)
def no_global_seed():
    """A global seed changes how tf.data shuffles, so one test's must not reach the next."""
    yield
    if importlib.util.find_spec("tensorflow") and tf.compat.v1.get_seed(None) != (None, None):
        tf.random.set_seed(None)


@pytest.fixture(scope="session")
def fashion_mnist():
    folder = Path("/usr/share/datasets/fashion-mnist")
    if not folder.is_dir():
        pytest.skip("needs Debian's dataset-fashion-mnist package")
    return folder
