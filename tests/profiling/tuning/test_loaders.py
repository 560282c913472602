"""Workers and threads for PyTorch, Grain and PyDataset, on made-up timings and real reads."""

import runpy
import textwrap

import pytest

from dsource.inputs import open_inputs
from dsource.pipeline.construction import keeping_loaders
from dsource.pipeline.tfdata.hooks import watch_call_sites
from dsource.profiling.tuning.loaders.knobs import Knobs
from dsource.profiling.tuning.loaders.search import LoaderSearch, knobs_for
from dsource.profiling.tuning.patcher import Patcher, Script
from dsource.profiling.tuning.reader import Reader
from dsource.profiling.tuning.results import results_of
from dsource.profiling.tuning.settings import Settings
from dsource.profiling.tuning.speeds import Timing

pytestmark = pytest.mark.filterwarnings("ignore:.*fork", "ignore:Your `PyDataset`")

ROWS = """
import numpy as np

class Rows:
    def __init__(self, noise=0):
        self.rng, self.noise = np.random.default_rng(0), noise

    def __len__(self):
        return 8

    def __getitem__(self, index):
        return np.full(2, index + (self.noise and self.rng.random()), float), index
"""
TORCH = "import torch, torch.utils.data as td\ntorch.seed()\n" + ROWS


@pytest.fixture
def tuned(tmp_path, monkeypatch):
    """Returns the results and the patched text, where two workers are as fast as any number."""

    def time(self, seconds, trainer, values=None):
        workers = [values.get(name, 0) for name in ("num_workers", "workers", "num_threads")]
        return Timing(1.0 if max(workers) > 1 else 4.0)

    monkeypatch.setattr(Knobs, "time", time)
    monkeypatch.setattr("dsource.profiling.tuning.loaders.knobs.usable_cores", lambda: 2)

    def run(head, text, **options):
        path = tmp_path / "loaders.py"
        path.write_text(head + textwrap.dedent(text))
        with keeping_loaders() as made:
            with watch_call_sites():
                build = runpy.run_path(str(path))["build"]
            with open_inputs(build, timeout=600) as inputs:
                script = Script(texts={}, made=made, folder=tmp_path, load_seconds=0, load_bytes=0, start=None)
                reader, settings = Reader(inputs), Settings(epochs=3, memory_budget=1e9, **options)
                patcher = Patcher(script)
                search = LoaderSearch(knobs_for(reader, settings, patcher.surroundings, made), None, patcher)
                search.run(offers=True)
                results = results_of(search, 1)
                return results, "".join(
                    each.after.decode() for each in patcher.patch(sum(results.operations, ())).changes
                )

    return run


def test_a_data_loader_gets_persistent_workers(tuned):
    pytest.importorskip("torch")
    results, text = tuned(TORCH, "def build():\n    return td.DataLoader(Rows(), 2, shuffle=True)\n")
    assert "td.DataLoader(Rows(), 2, shuffle=True, num_workers=2, persistent_workers=True)" in text
    assert results.changes[0].gain == 4


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("def build():\n    return td.DataLoader(Rows(noise=1), 2)", "would repeat random draws"),
        (
            """
            class Flipped(Rows):
                def __getitem__(self, index):  # The global generator is seeded for each worker, and `rng` is not.
                    return super().__getitem__(index)[0] + np.random.random()
            def build():
                return td.DataLoader(Flipped(noise=1), 2)
            """,
            "would repeat random draws",
        ),
        (
            """
            class Stream(td.IterableDataset):
                def __iter__(self):
                    return iter(np.eye(8))
            def build():
                return td.DataLoader(Stream(), 2)
            """,
            "would repeat every example",
        ),
        (
            """
            def build():
                file = open(__file__)
                return td.DataLoader(Rows(), 2, collate_fn=lambda rows: (file.seek(0), len(file.read(1))))
            """,
            "the position in the open file `file`",
        ),
    ],
)
def test_no_workers_where_they_would_do_harm(tuned, text, reason):
    pytest.importorskip("torch")
    results, patched = tuned(TORCH, text)
    assert not patched
    assert reason in results.offers[0].obstacle


def test_no_workers_on_a_line_whose_other_loader_they_would_harm(tuned):
    pytest.importorskip("torch")
    text = """
        def load(rows):
            return td.DataLoader(rows, 2)
        def build():
            return load(Rows())
        def train():
            return load(Rows(noise=1))
        train()
    """
    results, patched = tuned(TORCH, text)
    assert not patched
    assert "another loader too. The workers would repeat random draws" in results.offers[0].obstacle


SETTING = """
    class Settings:
        jobs = 0
    def build():
        return td.DataLoader(Rows(), 2, num_workers=Settings.jobs)
    def other():
        return td.DataLoader(Rows(noise={}), num_workers=Settings.jobs, batch_size=2)
    other()
"""


def test_a_setting_of_two_loaders_is_changed_only_if_that_suits_both(tuned):
    pytest.importorskip("torch")
    _, patched = tuned(TORCH, SETTING.format(0))
    assert "jobs = 2" in patched
    assert "num_workers=Settings.jobs, persistent_workers=Settings.jobs > 0)" in patched
    results, patched = tuned(TORCH, SETTING.format(1))
    assert not patched
    assert "another loader too. The workers would repeat random draws" in results.offers[0].obstacle


@pytest.mark.parametrize(
    "change",
    [
        "Staged = type('Staged', (Rows,), {'set_epoch': print})",
        "class Staged(Rows):\n    def harden(self):\n        self.noise = 0",
        "Staged = Rows\ndef train(loader):\n    for epoch in range(3):\n        loader.dataset.noise = epoch",
        "Staged = Rows\ndef train(rows):\n    for epoch in range(3):\n        np.random.shuffle(rows.noise)",
    ],
)
def test_workers_do_not_persist_where_the_data_set_is_changed(tuned, change):
    pytest.importorskip("torch")
    text = f"{change}\ndef build():\n    return td.DataLoader(Staged(), 2)\n"
    assert "td.DataLoader(Staged(), 2, num_workers=2)\n" in tuned(TORCH, text)[1]


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("g.MapDataset.source(Rows()).to_iter_dataset(g.ReadOptions(1, 0)).batch(2)", "g.ReadOptions(16, 500)"),
        ("g.load(Rows(), num_epochs=1, read_options=g.ReadOptions(num_threads=1))", "g.ReadOptions(num_threads=16)"),
        ("g.MapDataset.source(Rows()).batch(2)", ".batch(2).to_iter_dataset(g.ReadOptions(num_threads=32,"),
    ],
)
def test_grain_gets_threads(tuned, old, new):
    pytest.importorskip("grain")
    assert new in tuned("import grain.python as g\n" + ROWS, f"def build():\n    return {old}\n")[1]


@pytest.mark.parametrize(
    ("init", "expected"),
    [
        ("(self, **options):\n        super().__init__(**options)", "return Batches(workers=2)"),
        ("(self):\n        super().__init__()", "super().__init__(workers=2)"),
        ("(self):\n        self.size = 2", "super().__init__(workers=2)\n        self.size = 2"),
    ],
)
def test_a_py_dataset_gets_threads_where_its_class_allows(tuned, init, expected):
    text = f"""
class Batches(keras.utils.PyDataset):
    def __init__{init}
    def __len__(self):
        return 4
    def __getitem__(self, index):
        return np.full((2, 3), index), np.zeros(2)
def build():
    return Batches()
"""
    assert expected in tuned("import keras, numpy as np\n", text)[1]


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        ("self.buffer[:] = index; return self.buffer.copy()", "overwrite each other's `self.buffer`"),
        ("self.cursor += 1; return self.buffer + self.cursor", "overwrite each other's `self.cursor`"),
        ("self.cursor += 1; return self.buffer + index", None),
    ],
)
@pytest.mark.parametrize("loader", ["Batches()", "g.MapDataset.source(Batches()).to_iter_dataset(g.ReadOptions(1))"])
def test_no_threads_where_they_would_race(tuned, body, reason, loader):
    if "g." in loader:
        pytest.importorskip("grain")
    text = f"""
class Batches({"object" if "g." in loader else "keras.utils.PyDataset"}):
    def __init__(self):
        super().__init__()
        self.buffer, self.cursor = np.zeros((2, 3)), 0
    def __len__(self):
        return 4
    def __getitem__(self, index):
        {body}
def build():
    {"import grain as g" if "g." in loader else ""}
    return {loader}
"""
    results, patched = tuned("import keras, numpy as np\n", text)
    has_threads = bool(patched) and "use_multiprocessing" not in patched
    assert has_threads == (reason is None)
    assert patched or reason in results.offers[0].obstacle
