"""Finding a GPU's counters, and keeping TensorFlow off it, with made-up GPUs."""

import importlib.machinery
import os
import subprocess
import sys
from types import SimpleNamespace

import pytest
import tensorflow as tf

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
    with devices.gpu_counters(device) as (name, utilization):
        assert (name, utilization()) == expected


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
