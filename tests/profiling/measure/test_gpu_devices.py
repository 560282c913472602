"""Choosing a device, reading its counters, and leaving it to the framework that trains, with made-up devices."""

import importlib.machinery
import os
import subprocess
import sys
from types import SimpleNamespace

import keras
import numpy as np
import pytest
import tensorflow as tf

from dsource import DsourceError
from dsource.inputs import open_inputs
from dsource.profiling import profile
from dsource.profiling.consumers import devices

# In CUDA's order, which is not that of the buses.
GPUS = {b"0000:C1:00.0": ("fast", 90), b"0000:01:00.0": ("slow", 10), b"0000:41:00.0": ("middling", 50)}


class Driver:
    def cuDeviceGet(self, gpu, number):
        gpu.contents.value = number
        return 0

    def cuDeviceGetPCIBusId(self, text, size, gpu):
        text.value = list(GPUS)[gpu.value]
        return 0


@pytest.fixture
def three_gpus(monkeypatch):
    nvml = SimpleNamespace(
        __spec__=importlib.machinery.ModuleSpec("pynvml", None),
        NVMLError=LookupError,
        nvmlInit=lambda: None,
        nvmlShutdown=lambda: None,
        nvmlDeviceGetHandleByPciBusId=GPUS.__getitem__,
        nvmlDeviceGetName=lambda gpu: gpu[0],
        nvmlDeviceGetUtilizationRates=lambda gpu: SimpleNamespace(gpu=gpu[1]),
    )
    monkeypatch.setitem(sys.modules, "pynvml", nvml)
    monkeypatch.setattr(devices.ctypes, "CDLL", lambda name: Driver())


@pytest.mark.parametrize(
    ("visible", "parts", "device", "expected"),
    [
        ([0, 1, 2], None, "gpu:0", ("fast", 0.9)),
        ([2], None, "gpu:0", ("middling", 0.5)),
        ([1, 2], ["half", "half"], "gpu:1", ("slow", 0.1)),
    ],
)
def test_the_counters_are_those_of_the_gpu_in_use(three_gpus, monkeypatch, visible, parts, device, expected):
    physical = [tf.config.PhysicalDevice(f"/physical_device:GPU:{number}", "GPU") for number in visible]
    monkeypatch.setattr(tf.config, "get_visible_devices", lambda kind: physical)
    monkeypatch.setattr(tf.config, "get_logical_device_configuration", lambda gpu: parts)
    with devices.gpu_counters("tensorflow", device) as (name, utilization):
        assert (name, utilization()) == expected


def test_tensorflows_tpu_is_the_default(monkeypatch):
    monkeypatch.setattr(tf.config, "list_logical_devices", lambda kind: {"TPU": "ab", "GPU": "", "CPU": "a"}[kind])
    assert [devices.choose_device(asked) for asked in (None, "tpu:1", "cpu")] == ["tpu:0", "tpu:1", "cpu:0"]


@pytest.mark.parametrize(("platform", "asked", "name"), [("tpu", "tpu", "tpu:0"), ("METAL", "gpu", "metal:0")])
def test_jaxs_accelerator_is_the_default_whatever_its_make(platform, asked, name, monkeypatch):
    jax = SimpleNamespace(local_devices=lambda backend=platform: [SimpleNamespace(platform=backend)])
    monkeypatch.setitem(sys.modules, "jax", jax)
    monkeypatch.setattr(keras.backend, "backend", lambda: "jax")
    assert devices.choose_device(None) == devices.choose_device(asked) == name


def test_on_pytorch_apples_gpu_is_the_default_and_a_device_that_cannot_be_timed_is_refused(monkeypatch):
    torch = pytest.importorskip("torch")
    monkeypatch.setattr(keras.backend, "backend", lambda: "torch")
    monkeypatch.setattr(torch.mps, "is_available", lambda: True)
    monkeypatch.setattr(torch.mps, "device_count", lambda: 1)
    monkeypatch.setattr(keras.ops, "zeros", lambda shape: SimpleNamespace(device=torch.device("mps")))
    assert devices.choose_device(None) == devices.choose_device("gpu") == "mps:0"
    monkeypatch.setattr(keras.ops, "zeros", lambda shape: SimpleNamespace(device=torch.device("xla:0")))
    with pytest.raises(DsourceError, match="cannot time PyTorch's steps on xla:0"):
        devices.choose_device(None)


def test_pytorchs_default_device_reaches_the_reading_thread():
    torch = pytest.importorskip("torch")

    def batches():
        yield np.array([torch.zeros(1).is_meta])

    torch.set_default_device("meta")
    try:
        with open_inputs(batches) as inputs:
            assert inputs.peek()[0].all()
    finally:
        torch.set_default_device(None)


def test_a_file_cache_that_is_prefetched_to_the_device_is_profiled_and_needs_no_copy(tmp_path):
    model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(2)])
    model.compile("sgd", "mse")
    rows = tf.data.Dataset.from_tensor_slices((np.ones((64, 2), "float32"),) * 2)
    on_host = rows.cache(str(tmp_path / "cache")).shuffle(8, seed=1).batch(4)
    prefetched = on_host.apply(tf.data.experimental.prefetch_to_device("/cpu:1"))
    result = profile(prefetched, model, device="cpu:1", duration=0.3)
    assert [stage.stage for stage in result.stages][-2:] == ["copy_to_device", "prefetch"]
    assert (result.copy, result.step_ms.host) == (None, None)
    assert profile(on_host, model, device="cpu:1", duration=0.3).copy.bytes == 64
    assert list(tmp_path.iterdir()) == []


def test_frameworks_that_are_only_imported_are_not_started(tmp_path):
    pytest.importorskip("jax")
    code = """
import jax, numpy, tensorflow, time
from jax._src import xla_bridge
from tensorflow.python.eager import context
from dsource.profiling import ProfiledLoader
from dsource.profiling.consumers.frameworks import started
loader = ProfiledLoader([numpy.ones((2, 2))] * 200, duration=0.2)
while not loader.is_ready:
    for batch in loader:
        time.sleep(0.001)
assert loader.result.machine.device is None
assert not xla_bridge.backends_are_initialized() and not context.context()._initialized
jax.numpy.ones(1), tensorflow.ones(1)
assert [framework.name for framework in started()] == ["jax", "tensorflow"]
"""
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)


@pytest.mark.parametrize(
    ("setting", "entry", "is_hidden"),
    [
        ("variable", "main(['show', 'data.py:batches', '--output', 'grid.png'])", True),
        ("script", "main(['check', 'data.py:batches'])", True),
        ("keras.json", "import data; from dsource.profiling import check; check(data.batches)", True),
        (None, "main(['check', 'data.py:batches'])", False),
    ],
)
def test_whatever_reads_data_keeps_tensorflow_off_the_gpu_under_another_backend(setting, entry, is_hidden, tmp_path):
    # A stand-in, since the real one has no GPU to show here and takes seconds to import.
    (tmp_path / "tensorflow.py").write_text(
        "import sys\n"
        "class data:\n"
        "    class Dataset: __iter__ = reduce = get_single_element = print\n"
        "class Tensor: __sub__ = print\n"
        "class autograph:\n"
        "    class experimental: do_not_convert = staticmethod(lambda function: function)\n"
        "class config:\n"
        "    def set_visible_devices(devices, kind): print('visible:', devices, kind, file=sys.stderr)\n"
    )
    script = "import numpy, tensorflow\ndef batches(): return [numpy.ones((2, 4, 4, 3))]\n"
    environment = os.environ | {"KERAS_BACKEND": "", "KERAS_HOME": str(tmp_path)}
    if setting == "variable":
        environment["KERAS_BACKEND"] = "jax"
    elif setting == "script":
        script = "import os\nos.environ['KERAS_BACKEND'] = 'torch'\n" + script
    elif setting == "keras.json":
        (tmp_path / "keras.json").write_text('{"backend": "jax"}')
    (tmp_path / "data.py").write_text(script)
    command = [sys.executable, "-c", f"from dsource.cli.main import main; {entry}"]
    run = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert "Error" not in run.stderr
    assert ("visible: [] GPU" in run.stderr) == is_hidden, run.stderr
