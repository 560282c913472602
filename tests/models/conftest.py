"""The tests of this folder are one contract for TensorFlow and JAX. `KERAS_BACKEND` says which is held to it."""

import keras
import pytest

if keras.backend.backend() == "jax":
    import jax

    # The second stands in for an accelerator. It must exist before JAX runs anything.
    jax.config.update("jax_num_cpu_devices", 2)
    # These networks are tiny, so nearly all of their time is XLA's compiling.
    jax.config.update("jax_disable_most_optimizations", True)
    collect_ignore = ["test_forward_backward.py"]
    collect_ignore += [
        f"gradients/test_{name}.py" for name in ("gpu_conditions", "kernels", "replicas", "rewrites", "rows", "rules")
    ]
else:
    collect_ignore = ["jax"]


def pytest_runtest_setup(item):
    if item.get_closest_marker("tensorflow") and keras.backend.backend() != "tensorflow":
        pytest.skip("It needs the TensorFlow backend.")


@pytest.fixture(scope="session")
def two_devices():
    def scope():
        """Return a scope in which models are made, and trained, on two logical CPU devices."""
        if keras.backend.backend() == "jax":
            return keras.distribution.DataParallel(devices=["cpu:0", "cpu:1"]).scope()
        import tensorflow as tf

        # The default ops of two strategies in one process would share collective keys.
        return tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"], tf.distribute.ReductionToOneDevice()).scope()

    return scope
