"""Loops whose steps are queued on a device, and run while the script goes on."""

import contextlib
import itertools
import sys
import time
from types import SimpleNamespace

import numpy as np
import pytest

from dsource.profiling import ProfiledLoader
from dsource.profiling.consumers.frameworks import JAX
from dsource.profiling.measure.profiler import Settings
from dsource.profiling.rehearsal import loop_device
from dsource.profiling.rehearsal.script_profile import profile_run

torch = pytest.importorskip("torch")
PEAK = 3 * 2**30
LOOP = """
import made_up_gpu as gpu
gpu.now, gpu.spend = now, spend
def step(*batch):
    gpu.queue(0.09)
    optax.apply_updates(batch)  # It returns after 0.04.
for epoch in range(2):
    for x, y in batches(1000, {read}):
        {before}
        step(x, y)
        {after}
"""


class Gpu:
    """It works through its queue by the rehearsal's clock."""

    busy_until = 0.0
    now, spend = staticmethod(time.perf_counter), staticmethod(time.sleep)

    def queue(self, seconds):
        self.busy_until = max(self.busy_until, self.now()) + seconds

    def query(self):
        return self.now() > self.busy_until + 1e-9

    def wait(self, *_):
        if self.busy_until > self.now():
            self.spend(self.busy_until - self.now())

    def work_on_host(self, milliseconds):
        for _ in range(milliseconds):
            self.spend(0.001)

    def to(self, batch):
        self.wait()
        return batch


@pytest.fixture
def gpu(monkeypatch):
    gpu = Gpu()
    cuda = {
        "is_initialized": lambda: True,
        "device_count": lambda: 2,
        "current_device": lambda: 1,
        "set_device": lambda index: None,
        "memory_allocated": lambda index: index * 2**20,
        "max_memory_allocated": lambda index: index * PEAK,
        "current_stream": lambda index: gpu,
        "synchronize": gpu.wait,
    }
    for name, function in cuda.items():
        monkeypatch.setattr(torch.cuda, name, function)
    monkeypatch.setattr(torch, "as_tensor", lambda array, device: {"cuda:1": array}[device])
    monkeypatch.setitem(sys.modules, "made_up_gpu", gpu)
    monkeypatch.setattr(loop_device, "UTILIZATION_SECONDS", 0.0)
    counters = {("torch", "gpu:1"): ("made-up", itertools.cycle([0.5, 1.0]).__next__)}
    monkeypatch.setattr(loop_device, "gpu_counters", lambda *device: contextlib.nullcontext(counters[device]))
    return gpu


@pytest.mark.parametrize(
    ("read", "before", "after", "expected"),
    [
        (0.0, "x = gpu.to(x)", "", {"step": 180}),
        (0.03, "x = gpu.to(x)", "", {"step": 180}),
        (0.0, "x = gpu.to(x)", "gpu.work_on_host(80)", {"step": 180, "loop": 60}),
        (0.03, "", "loss = gpu.wait()", {"step": 180, "input": 60}),
    ],
    ids=["a copy waits", "the loader is hidden", "a slow line is partly hidden", "item waits"],
)
def test_the_time_in_which_the_device_is_busy_is_the_steps(gpu, rehearse, read, before, after, expected):
    found = rehearse(LOOP.format(read=read, before=before, after=after))
    # Nothing is queued ahead of an epoch's first step, whose samples count for a little.
    parts = dict.fromkeys(["input", "loop"], 0)
    assert parts | found.parts == pytest.approx(parts | expected, abs=5)


def has_the_devices_figures(result):
    machine = result.machine
    assert (machine.backend, machine.device, machine.device_name) == ("torch", "gpu:1", "made-up")
    assert (machine.device_utilization, machine.device_peak_bytes) == (0.75, PEAK)
    return result.copy.bytes == 128 and result.copy.ms > 0


def test_a_scripts_own_loop_gets_utilization_peak_memory_and_copy_time(gpu, rehearse):
    found = rehearse(LOOP.format(read=0.03, before="x = gpu.to(x)", after=""))
    found.variables["spend"] = lambda seconds: None
    result = profile_run(found.outcome, Settings(duration=0.2), timeout=60)
    assert has_the_devices_figures(result)
    assert result.verdict == "compute-bound"


def test_so_does_a_profiled_loader(gpu):
    loader = ProfiledLoader([(np.ones((8, 2), "float32"), np.arange(8))] * 200, duration=0.2)
    while not loader.is_ready:
        for _ in loader:
            time.sleep(0.001)
    assert has_the_devices_figures(loader.result)


def test_jax_is_busy_until_the_arrays_of_its_last_step_are_ready_or_used_up(monkeypatch):
    states = ["ready", "pending", "pending"]
    arrays = [
        SimpleNamespace(is_ready=lambda n=n: states[n] == "ready", is_deleted=lambda n=n: states[n] == "used up")
        for n in range(3)
    ]
    monkeypatch.setitem(sys.modules, "jax", SimpleNamespace(live_arrays=lambda: arrays))
    is_busy = JAX.watch_queue()
    states[2] = "used up"
    assert is_busy()
    states[1] = "ready"
    assert not is_busy()
