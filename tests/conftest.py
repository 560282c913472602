import importlib.util
import os
from pathlib import Path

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


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Keeps the demo's files out of the user's own cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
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
