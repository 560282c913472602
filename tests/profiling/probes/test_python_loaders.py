"""Stages, lines and advice for real Python loaders. Planted delays are far larger than anything that load could add."""

import importlib
import multiprocessing
import queue
import threading
import time

import keras
import numpy as np
import pytest
from PIL import Image

from dsource import DsourceError
from dsource.explain import source_line
from dsource.inputs import open_inputs
from dsource.pipeline.lengths import finite_length
from dsource.profiling import profile
from dsource.profiling.probes import probe_for
from dsource.profiling.probes.base import InputTime

ROW = np.ones(3, "float32")


def fetch(value):
    time.sleep(0.01)  # the slow line
    return value


def indirectly(value):
    return fetch(value)


class Compose:
    def __init__(self, transforms):
        self.transforms = transforms

    def __call__(self, value):
        for transform in self.transforms:
            value = transform(value)
        return value


class Rows:
    def __init__(self, transform=np.negative, length=4000):
        self.transform, self.length = transform, length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.transform(ROW), index


@pytest.fixture
def data():
    return pytest.importorskip("torch.utils.data")


@pytest.fixture
def grain():
    return pytest.importorskip("grain")


@pytest.fixture(autouse=True)
def no_worker_is_left():
    before = set(multiprocessing.active_children())
    yield
    for child in set(multiprocessing.active_children()) - before:
        child.join(60)
    assert set(multiprocessing.active_children()) <= before


def blame(build):
    with open_inputs(build, timeout=30) as inputs:
        probe = probe_for(inputs)
        return probe.run(lambda: probe.blame(0.4, InputTime(ms=40.0, cores_busy=0.0, includes_start=False)))


def blame_start(build):
    with open_inputs(build, timeout=30) as inputs:
        probe = probe_for(inputs)
        probe.run(lambda: probe.blame(0.1, InputTime(ms=1.0, cores_busy=0.0, includes_start=False)))
        pause = probe.run(lambda: probe.blame_epoch_start(0.6))
    return source_line(*pause.line), pause.fix


def names(found):
    return [(stage.stage, stage.function) for stage in found.stages]


@pytest.mark.parametrize("workers", [0, 2])
def test_a_data_loader_shows_its_stages_and_the_line_below_a_transform(data, workers):
    def build():
        rows = Rows(Compose([np.sqrt, indirectly]))
        return data.DataLoader(data.Subset(data.ConcatDataset([rows, rows]), range(999)), 4, num_workers=workers)

    found = blame(build)
    assert names(found) == [
        ("Dataset", "Rows"),
        ("transform", "sqrt"),
        ("transform", "indirectly"),
        ("ConcatDataset", None),
        ("Subset", None),
        ("sampler", "SequentialSampler"),
        ("collate_fn", "default_collate"),
        *[("workers", None)] * bool(workers),
    ]
    choke = found.choke
    assert (choke.function, choke.cause, choke.file) == ("indirectly", "io", __file__)
    assert choke.source.endswith("the slow line")
    assert choke.advice[0] == "Pass num_workers=8, persistent_workers=True to the DataLoader."
    stage = found.stages[choke.stage_id]
    assert (stage.parallelism, stage.elements) == (workers or 1, 4)


def test_a_slow_collate_fn_is_its_own_stage_and_shapes_the_batch(data):
    def collate(examples):
        return fetch(np.stack([row for row, _ in examples]))

    loader = data.DataLoader(Rows(), 4, collate_fn=collate, num_workers=1, persistent_workers=True)
    choke = blame(loader).choke
    assert (choke.stage, choke.function) == ("collate_fn", "collate")
    assert choke.advice[0] == "Pass num_workers=8 to the DataLoader."
    with open_inputs(loader) as inputs:
        assert source_line(*probe_for(inputs).blame_shapes([8, 16]).line) == "def collate(examples):"


def test_workers_for_an_iterable_data_set_come_with_sharding(data):
    class Stream(data.IterableDataset):
        def __iter__(self):
            while True:
                yield fetch(ROW)

    choke = blame(data.DataLoader(Stream(), 2)).choke
    assert (choke.stage, choke.function) == ("IterableDataset", "Stream")
    assert "num_workers=8" in choke.advice[0]
    assert "get_worker_info" in choke.advice[0]


def test_work_that_is_all_in_pytorch_is_blamed_on_the_users_call(data):
    import torch

    choke = blame(lambda: data.DataLoader(data.TensorDataset(torch.ones(9000, 2)), 500)).choke
    assert choke.file == __file__
    assert "data.TensorDataset(" in choke.source
    assert choke.function.startswith("torch.")


def test_a_data_loader_keeps_its_generator_and_its_persistent_workers(data):
    import torch

    def build():
        generator = torch.Generator().manual_seed(0)
        return data.DataLoader(range(40), 8, True, generator=generator, num_workers=1, persistent_workers=True)

    def rest_of_two_epochs(loader, between):
        iterator = iter(loader)
        next(iterator)
        between(loader)
        return [batch.tolist() for batch in (*iterator, *loader)]

    looked_at = rest_of_two_epochs(build(), lambda loader: profile(loader, duration=0.1))
    assert looked_at == rest_of_two_epochs(build(), id)


def test_workers_that_start_slowly_are_blamed_on_their_set_up(data):
    def connect(worker):
        time.sleep(1.5)  # Forking and stopping a large process are part of the pause too.

    source, fix = blame_start(data.DataLoader(Rows(length=8), 4, num_workers=1, worker_init_fn=connect))
    assert source.startswith("time.sleep(1.5)")
    assert "persistent_workers=True" in fix


def test_a_stuck_worker_process_is_named_and_stopped(data, hold_timeouts):
    hangs = multiprocessing.RawValue("b")  # It has no lock that a killed worker could keep.
    hold_timeouts(lambda: hangs.value)

    def hang(value):
        hangs.value = True
        time.sleep(600)

    with pytest.raises(DsourceError, match=r"(?s)No batch arrived.*time\.sleep\(600\)"):
        profile(data.DataLoader(Rows(hang), 2, num_workers=1), timeout=1)


@pytest.mark.parametrize("method", multiprocessing.get_all_start_methods())
def test_lines_are_sampled_in_processes_however_they_start(method, tmp_path, monkeypatch):
    (tmp_path / f"work_{method}.py").write_text("import time\ndef work(n):\n    time.sleep(0.02)\n    return [n]\n")
    monkeypatch.syspath_prepend(tmp_path)
    work = importlib.import_module(f"work_{method}").work

    def batches():
        with multiprocessing.get_context(method).Pool(1) as pool:
            yield from pool.imap(work, range(1000))

    assert blame(batches).choke.source == "time.sleep(0.02)"


def test_a_grain_chain_has_a_stage_for_each_call(grain):
    def build():
        rows = grain.MapDataset.source(range(9000)).seed(0).shuffle()
        rows = rows.map(abs)
        rows = rows.map(indirectly)
        return rows.to_iter_dataset(grain.ReadOptions(4, 8)).batch(4)

    found = blame(build)
    assert [stage.stage for stage in found.stages] == ["source", "shuffle", "map", "map", "to_iter_dataset", "batch"]
    stage = found.stages[found.choke.stage_id]
    assert (stage.source, stage.parallelism, stage.elements) == ("rows = rows.map(indirectly)", 4, 4)
    assert (found.choke.cause, found.choke.source) == ("io", "time.sleep(0.01)  # the slow line")
    assert "ReadOptions(num_threads=32" in found.choke.advice[0]


def test_a_grain_data_loader_shows_its_operations(grain):
    class Fetch(grain.transforms.Map):
        def map(self, value):
            return fetch(value)

    reading = grain.ReadOptions(num_threads=4, prefetch_buffer_size=40)
    found = blame(lambda: grain.load(range(9000), batch_size=4, transformations=[Fetch()], read_options=reading))
    assert [stage.stage for stage in found.stages] == ["source", "sampler", "to_iter_dataset", "map", "batch"]
    assert (found.choke.stage, found.choke.function) == ("map", "Fetch")
    assert found.choke.advice[0] == "Pass worker_count=8 to grain.DataLoader or grain.load."


def test_grain_lengths_allow_for_filters_and_for_each_workers_last_batch(grain):
    def length(dataset):
        with open_inputs(dataset) as inputs:
            return finite_length(inputs.root)

    numbers = grain.MapDataset.range(10)
    assert length(numbers.batch(4)) == 3
    assert length(numbers.filter(bool).to_iter_dataset().batch(4)) is None
    assert length(numbers.repeat().batch(4)) is None
    assert length(numbers.to_iter_dataset().batch(4).mp_prefetch(grain.MultiprocessingOptions(2))) == 4


class Pages(keras.utils.PyDataset):
    def __len__(self):
        return 5000

    def __getitem__(self, index):
        return indirectly(np.ones((2, 3))), np.ones(2)


@pytest.mark.parametrize("in_processes", [False, True])
def test_a_py_datasets_workers_are_sampled(in_processes):
    found = blame(Pages(workers=2, use_multiprocessing=in_processes))
    assert names(found) == [("PyDataset", "Pages"), ("workers", None)]
    assert (found.choke.cause, found.stages[0].parallelism) == ("io", 2)
    assert found.choke.source.endswith("the slow line")
    assert found.choke.advice[0].startswith("Pass workers=8 to")


def test_a_slow_epoch_hook_is_blamed_though_no_epoch_ended():
    class Reloading(Pages):
        def on_epoch_end(self):
            time.sleep(0.6)

    assert blame_start(Reloading())[0] == "time.sleep(0.6)"


def test_a_legacy_flow_is_blamed_on_the_users_call_and_saves_nothing(tmp_path):
    pytest.importorskip("scipy")
    tf = pytest.importorskip("tensorflow")
    (tmp_path / "images" / "a").mkdir(parents=True)
    (tmp_path / "saved").mkdir()
    Image.new("RGB", (8, 8)).save(tmp_path / "images" / "a" / "0.png")

    def build(**options):
        maker = tf.keras.preprocessing.image.ImageDataGenerator(rotation_range=30)
        return maker.flow_from_directory(tmp_path / "images", target_size=(600, 600), **options)

    found = blame(build)
    assert [stage.stage for stage in found.stages] == ["flow_from_directory", "ImageDataGenerator"]
    assert "ImageDataGenerator(rotation_range=30)" in found.choke.source
    assert found.choke.function.startswith("scipy.")
    assert any("keras.layers.RandomRotation" in idea for idea in found.choke.advice)
    flow = build(save_to_dir=tmp_path / "saved")
    with open_inputs(flow) as inputs:
        inputs.peek()
    assert (flow.total_batches_seen, list((tmp_path / "saved").iterdir())) == (0, [])


def test_chained_generators_are_stages():
    def read():
        while True:
            yield ROW

    def augment(rows):
        for row in rows:
            yield fetch(row)

    found = blame(lambda: (row[None] for row in augment(read())))
    assert [stage.function for stage in found.stages] == ["read", "augment", "<genexpr>"]
    assert found.choke.function == "augment"


def test_waiting_for_a_thread_of_ones_own_is_not_the_work():
    def batches():
        ready = queue.Queue()
        threading.Thread(target=lambda: [ready.put(fetch(ROW)) for _ in range(80)], daemon=True).start()
        for _ in range(80):
            yield ready.get()

    assert blame(batches).choke.source.endswith("the slow line")


def test_a_generators_set_up_is_blamed_for_the_pause():
    def batches():
        time.sleep(0.6)
        for _ in range(100):
            yield fetch(ROW)

    assert blame_start(batches)[0] == "time.sleep(0.6)"


def test_a_wrapped_data_loader_keeps_its_stages_and_its_advice(data):
    def as_numpy(loader):
        for rows, _ in loader:
            yield rows.numpy()

    found = blame(lambda: as_numpy(data.DataLoader(Rows(fetch), 2, num_workers=1)))
    assert names(found)[-2:] == [("workers", None), ("generator", "as_numpy")]
    assert (found.choke.stage, found.choke.function) == ("transform", "fetch")
    assert found.choke.advice[0].startswith("Pass num_workers=8,")


def test_a_thread_that_the_loader_started_earlier_is_sampled():
    is_over = threading.Event()

    class Prefetcher:
        def __init__(self):
            self.ready = queue.Queue()
            threading.Thread(target=self.work, daemon=True).start()

        def work(self):
            while not is_over.is_set():
                self.ready.put(fetch(ROW))
            self.ready.put(None)

        def __iter__(self):
            while (row := self.ready.get()) is not None:
                yield row
            self.ready.put(None)

    try:
        assert blame(Prefetcher()).choke.source.endswith("the slow line")
    finally:
        is_over.set()
