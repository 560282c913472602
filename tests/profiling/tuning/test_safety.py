"""Scripts with shared state, rehearsed and searched on made-up timings. No patch may change their data."""

import contextlib
import itertools
import random
import sys
import textwrap
import types
from pathlib import Path

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from dsource.inputs import open_inputs
from dsource.pipeline.construction import keeping_loaders
from dsource.pipeline.tfdata.hooks import watch_call_sites
from dsource.profiling.tuning.loaders.knobs import Knobs
from dsource.profiling.tuning.loaders.search import LoaderSearch, knobs_for
from dsource.profiling.tuning.observations import difference
from dsource.profiling.tuning.patcher import Patcher, Script
from dsource.profiling.tuning.reader import Reader
from dsource.profiling.tuning.results import results_of
from dsource.profiling.tuning.safety.watch import watching
from dsource.profiling.tuning.settings import Settings
from dsource.profiling.tuning.speeds import Timing
from dsource.profiling.tuning.tfdata.search import DatasetSearch
from dsource.profiling.tuning.tfdata.timing import Timer
from dsource.profiling.tuning.tuner import roots_of
from dsource.usercode import Line

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.filterwarnings("ignore:.*fork", "ignore::ResourceWarning", "ignore:This DataLoader will")

SCRIPT = """\
import functools, itertools, os, random, threading, time, types
import keras, numpy as np, tensorflow as tf, torch
from dsource.pipeline.python.batches import as_batches
with open("rows.bin", "wb") as rows:
    rows.write(bytes(range(64)))
def pause():
    time.sleep(0.0003)
{setup}
def example(i):
{body}
{loader}
seen = []
see(loader)
for epoch in range(EPOCHS):
{each_epoch}
    for batch in as_batches(loader, shuffle=False):  # trains
        seen += np.ravel(batch).tolist()
{each_step}
"""
LOADERS = {
    "torch": """
        class Rows(torch.utils.data.Dataset):
            def __len__(self):
                return 8
            def __getitem__(self, i):
                return float(example(i))
        loader = torch.utils.data.DataLoader(Rows(), 2)
    """,
    "keras": """
        class Rows(keras.utils.PyDataset):
            def __len__(self):
                return 8
            def __getitem__(self, i):
                return (np.array([float(example(i))]),)
        loader = Rows()
    """,
    "tf.data": """
        def load(i):
            return tf.ensure_shape(tf.numpy_function(lambda i: float(example(int(i))), [i], tf.float64), ())
        loader = tf.data.Dataset.range(8).map(load).batch(2)
    """,
}
numbers = itertools.count()


def script(loader, setup="", body="return i", each_epoch="", each_step=""):
    parts = {"setup": (setup, 0), "body": (body, 4), "each_epoch": (each_epoch, 4), "each_step": (each_step, 8)}
    parts["loader"] = (LOADERS.get(loader, loader), 0)
    return SCRIPT.format(**{name: textwrap.indent(textwrap.dedent(text), " " * n) for name, (text, n) in parts.items()})


def run(text, epochs, see=lambda loader: None):
    """Run it as a new process would, with no generator seeded."""
    path = Path(f"script{next(numbers)}.py").absolute()
    path.write_text(text)
    random.setstate(random.Random().getstate())
    np.random.set_bit_generator(np.random.MT19937())
    torch.seed()
    module = types.ModuleType("__main__")
    vars(module).update(__file__=str(path), EPOCHS=epochs, see=see)
    exec(compile(text, path, "exec"), vars(module))
    return module


@contextlib.contextmanager
def searching(text, arguments=(), **options):
    """Rehearse the first of three epochs."""
    with keeping_loaders() as made:
        with watching() as watch, watch_call_sites():
            module = run(text, 1, lambda loader: watch.see_loader(roots_of(loader)))
        line = Line(module.__file__, text[: text.index("# trains")].count("\n") + 1)
        facts = {"made": made, "watch": watch, "arguments": arguments, "folder": Path.cwd(), "start": None}
        patcher = Patcher(Script(texts={module.__file__: text.encode()}, load_seconds=0, load_bytes=0, **facts), line)
        with open_inputs(module.loader, batched=True, timeout=600) as inputs:
            reader, settings = Reader(inputs), Settings(epochs=3, memory_budget=1e9, **options)
            knobs = knobs_for(reader, settings, patcher.surroundings, made)
            if knobs:
                yield LoaderSearch(knobs, None, patcher), patcher
            else:
                yield DatasetSearch(reader, settings, None, patcher.surroundings, patcher), patcher


def tuned(text, *, offers=True, **options):
    """Return the patched text of each file by its suffix, and the results."""
    with searching(text, **options) as (search, patcher):
        search.run(offers=offers)
        results = results_of(search, 0.01)
        changes = patcher.patch(sum(results.operations, ())).changes
    return {Path(change.file).suffix: change.after.decode() for change in changes}, results


@pytest.fixture(autouse=True)
def made_up_times(tmp_path, monkeypatch):
    """Two workers are as fast as any number. Keeping them, a parallel map and a cache each gain more."""

    def of_loader(self, seconds, trainer, values=None):
        workers = max(values.get("num_workers", 0), values.get("workers", 0))
        return Timing(
            (1 if workers > 1 else 4) / (1 + values.get("persistent_workers", 0) + values.get("pin_memory", 0))
        )

    def of_plan(self, plan, seconds, trainer=None):
        is_parallel = any("num_parallel_calls" in stage.arguments for stage in plan.stages())
        return Timing(8 / (1 + is_parallel) / (1 + any(stage.kind == "cache" for stage in plan.stages())))

    monkeypatch.setattr(Knobs, "time", of_loader)
    monkeypatch.setattr(Timer, "time", of_plan)
    monkeypatch.setattr(DatasetSearch, "measure_stages", lambda self: None)
    monkeypatch.setattr("dsource.profiling.tuning.loaders.knobs.usable_cores", lambda: 2)
    monkeypatch.setattr("dsource.profiling.tuning.tfdata.rewrites.parallel_map.WAITING_CALLS", (4,))
    monkeypatch.chdir(tmp_path)


# Each kind of state: its first value, and how an example uses it. S stands for wherever it is kept.
STATES = {
    "constant": ("np.arange(8)", "return S[i]"),
    "open file": ("open('rows.bin', 'rb', buffering=0)", "S.seek(i)\npause()\nreturn S.read(1)[0]"),
    "buffer": ("np.zeros(1)", "S[:] = i\npause()\nreturn S[0]"),
    "cursor": ("[0]", "S[0] += 1\npause()\nreturn S[0]"),
    "iterator": ("itertools.count()", "pause()\nreturn next(S)"),
    "seeded generator": ("np.random.default_rng(0)", "pause()\nreturn S.random()"),
    "vocabulary": ("{}", "if i * 5 % 8 not in S:\n    S[i * 5 % 8] = len(S)\nreturn S[i * 5 % 8]"),
    "last shard": (
        "[None, None]",
        "if S[0] != i // 2:\n    S[0] = i // 2\n    pause()\n    S[1] = i // 2\nreturn S[1]",
    ),
    "memo": ("{}", "if i not in S:\n    S[i] = np.full(1, i)\nreturn S[i][0]"),
    "setting": ("[1]", "return i * S[0]"),
}
HOMES = {
    "global": ("state = {}", "state"),
    "attribute": ("box = types.SimpleNamespace(inner=types.SimpleNamespace(state={}))", "box.inner.state"),
    "class": ("class Box:\n    state = {}", "Box.state"),
    "item": ("box = dict(state={})", "box['state']"),
    "closure": ("get = (lambda state: lambda: state)({})", "get()"),
}
CHANGES = [("S[0] = epoch + 1", ""), ("if epoch == 2:\n    S[0] = 7", ""), ("", "S[0] += 1")]


@settings(max_examples=8, suppress_health_check=list(HealthCheck))
@given(*map(st.sampled_from, (list(LOADERS), list(STATES), list(HOMES), CHANGES)), st.booleans())
def test_no_patch_changes_the_data(loader, state, home, change, cache_python):
    (first, use), (setup, path) = STATES[state], HOMES[home]
    each_epoch, each_step = (each.replace("S", path) if state == "setting" else "" for each in change)
    old = script(loader, setup.format(first), use.replace("S", path), each_epoch, each_step)
    patched, _ = tuned(old, offers=False, cache_python=cache_python)
    assert patched or state != "constant"
    if patched:
        assert run(patched[".py"], 3).seen == run(old, 3).seen


NOISY_READER = """
    class Records:
        def __init__(self):
            self.file = open("rows.bin", "rb", buffering=0)
        def get(self, i):
            self.file.seek(i)
            return self.file.read(1)[0] + np.random.random()
    records = Records()
"""


@pytest.mark.parametrize(
    ("loader", "cure"), [("torch", "os.getpid()"), ("keras", "with open("), ("tf.data", "with open(")]
)
def test_a_shared_file_is_offered_with_its_line_and_its_cure(loader, cure):
    patched, results = tuned(script(loader, NOISY_READER, "return records.get(i)"))
    offer = next(offer for offer in results.offers if offer.obstacle)
    assert not patched
    assert "the position in the open file `records.file`" in offer.obstacle
    assert offer.edits[0].source == "self.file.seek(i)"
    assert cure in offer.edits[0].code


@pytest.mark.parametrize("loader", ["keras", "tf.data"])
def test_the_comparison_alone_finds_a_race_behind_noise(loader):
    with searching(script(loader, NOISY_READER, "return records.get(i)")) as (search, _):
        if loader == "tf.data":
            fix = next(next(variants) for place, variants in search.openings(search.original) if "parallel" in place[0])
            assert search.fault(search.original, fix) == "changes the data"
        else:
            knobs = search.knobs
            raced = knobs.observe(knobs.original.count, {"workers": 4})
            assert knobs.original.random and not knobs.original.loose
            assert difference(knobs.original, raced) == "changes the data"


IN_EACH_WORKER = """
    class Records:
        opened_by = None
        def get(self, i):
            if self.opened_by != os.getpid():
                self.opened_by, self.file = os.getpid(), open("rows.bin", "rb")
            self.file.seek(i)
            return self.file.read(1)[0]
    records = Records()
"""


@pytest.mark.parametrize(
    ("loader", "setup", "body", "expected"),
    [
        ("torch", "", "return i + np.random.random() + random.random() + torch.rand(())", "persistent_workers=True"),
        ("torch", IN_EACH_WORKER, "return records.get(i)", "num_workers=2"),
        ("torch", "scratch = np.zeros(1)", "scratch[:] = i\nreturn scratch[0]", "num_workers=2"),
        ("keras", "rng = np.random.default_rng()", "return rng.random() + np.random.default_rng().random()", "=2)"),
        ("keras", "file, lock = open('rows.bin'), threading.Lock()", "with lock:\n    return file.seek(i)", "=2)"),
        ("tf.data", "from random import random", "return random() + tf.random.uniform(())", "num_parallel_calls"),
    ],
)
def test_sound_code_keeps_its_patch(loader, setup, body, expected):
    patched, results = tuned(script(loader, setup, body), offers=False)
    assert expected in patched.get(".py", ""), results.rejected


@pytest.mark.parametrize(
    ("loader", "setup", "body", "reason"),
    [
        ("keras", "np.random.seed(0)", "return np.random.random()", "would draw from `np.random` in no fixed order"),
        ("keras", "", "np.random.seed(i)\nreturn np.random.random()", "reseed each other's generator"),
        ("torch", "", "np.save('part.npy', i)\nreturn np.load('part.npy')", "overwrite each other's part.npy"),
        ("torch", "n = 0", "global n\nif i > 99:\n    n += 1\nreturn n", "its own copy of `n`"),
        ("torch", "n = 0", "global n\nif i == 5:\n    n = random.random()\nreturn i + n", "its own copy of `n`"),
        ("torch", "fd = os.open('rows.bin', os.O_RDONLY)", "return os.lseek(fd, i, 0)", "the open file rows.bin"),
    ],
)
def test_what_no_sample_shows_is_offered_with_the_reason(loader, setup, body, reason):
    patched, results = tuned(script(loader, setup, body))
    assert not patched
    assert reason in results.offers[0].obstacle


def test_a_seeded_run_keeps_its_draws_unless_that_is_allowed():
    drawing = script("torch", "torch.manual_seed(0)", "return torch.rand(())")
    patched, results = tuned(drawing)
    assert (patched, results.offers[0].switch) == ({}, "--reorder")
    assert "persistent_workers=True" in tuned(drawing, offers=False, reorder=True)[0][".py"]
    shuffling = script("torch", "torch.manual_seed(0)").replace("(Rows(), 2)", "(Rows(), 2, shuffle=True)")
    patched = tuned(shuffling, offers=False)[0][".py"]
    assert "num_workers=2)" in patched
    assert run(patched, 3).seen == run(shuffling, 3).seen


def test_workers_do_not_persist_past_a_change_in_a_later_epoch():
    setup, change = "config = types.SimpleNamespace(size=1, rate=1)", "if epoch == 2:\n    config.{} = 2"
    patched, results = tuned(script("torch", setup, "return config.size", change.format("size")))
    assert "num_workers=2)" in patched[".py"]
    assert "changes `config.size` between epochs" in results.offers[0].obstacle
    assert results.offers[0].edits[0].source == "config.size = 2"
    patched, _ = tuned(script("torch", setup, "return config.size", change.format("rate")), offers=False)
    assert "persistent_workers=True" in patched[".py"]


LABELS = """
    os.makedirs("labels", exist_ok=True)
    def write(folder, value):
        for i in range(8):
            with open(os.path.join(folder, f"{i}.txt"), "w") as file:
                file.write(str(value))
    write("labels", 0)
    def read(i):
        return tf.strings.to_number(tf.io.read_file(tf.strings.format("labels/{}.txt", i)))
    loader = tf.data.Dataset.range(8).map(read).batch(2)
"""


@pytest.mark.parametrize(
    ("each_epoch", "is_cached"),
    [
        ("write('labels', epoch)", False),
        ("if epoch == 2:\n    tf.io.write_file('labels/7.txt', '1')", False),
        ("if epoch == 2:\n    np.savetxt(input(), [1])", False),
        ("open('labels/train.log', 'a').close()\nif epoch == 2:\n    torch.save({}, f'epoch{epoch}.pt')", True),
    ],
)
def test_no_cache_of_files_that_the_script_rewrites(each_epoch, is_cached):
    patched, results = tuned(script(LABELS, each_epoch=each_epoch))
    assert (".cache()" in patched.get(".py", "")) == is_cached
    assert is_cached or "The script" in results.offers[0].obstacle


def test_no_cache_of_a_table_that_the_script_fills():
    loader = """
        table = tf.lookup.experimental.MutableHashTable(tf.int64, tf.int64, 0)
        loader = tf.data.Dataset.range(8).map(lambda i: table.lookup(i)).batch(2)
    """
    patched, _ = tuned(script(loader, each_epoch="table.insert(np.int64(1), np.int64(epoch))"), offers=False)
    assert ".cache()" not in patched.get(".py", "")


CONFIGURED = LOADERS["torch"].replace("(Rows(), 2)", "(Rows(), 2, num_workers=config['train']['workers'])")
READS_CONFIG = "import yaml\nconfig = dict(train=dict(workers=0)) | yaml.safe_load(open('run.yaml'))"


def test_a_plain_yaml_value_is_patched_in_place_of_the_default():
    Path("run.yaml").write_text("test:\n  workers: 0\ntrain:\n  workers: 0  # few\n")
    patched, _ = tuned(script(CONFIGURED, READS_CONFIG), offers=False)
    assert patched[".yaml"] == "test:\n  workers: 0\ntrain:\n  workers: 2  # few\n"
    assert "dict(workers=0)" in patched[".py"]


@pytest.mark.parametrize(
    ("value", "arguments", "reason"),
    [("&few 0", (), "Set `train.workers` in run.yaml to 2"), ("0", ("train.workers=0",), "on the command line")],
)
def test_any_other_setting_is_named(value, arguments, reason):
    Path("run.yaml").write_text(f"train:\n  workers: {value}\n")
    patched, results = tuned(script(CONFIGURED, READS_CONFIG), arguments=arguments)
    assert not patched
    assert reason in results.offers[0].obstacle


LIBRARY = """
    import dataclasses, torch
    @dataclasses.dataclass
    class TrainingArguments:
        dataloader_num_workers: int = 0
        dataloader_persistent_workers: bool = False
        def __post_init__(self):
            pass
    def get_train_dataloader(rows, arguments):
        return torch.utils.data.DataLoader(rows, 2, num_workers=arguments.dataloader_num_workers)
    def prepare(loader):
        return torch.utils.data.DataLoader(loader.dataset, batch_sampler=loader.batch_sampler)
"""


@pytest.mark.parametrize(
    ("call", "expected"),
    [
        ("get_train_dataloader(Rows(), TrainingArguments())", "TrainingArguments(dataloader_num_workers=2, data"),
        ("prepare(torch.utils.data.DataLoader(Rows(), 2))", "(Rows(), 2, num_workers=2, persistent_workers=True))"),
    ],
)
def test_a_loader_that_a_trainer_builds_is_set_in_the_users_call(monkeypatch, call, expected):
    """The library stands for Transformers and Accelerate, which take seconds to import."""
    folder = Path("site-packages", "transformers").absolute()
    folder.mkdir(parents=True)
    (folder / "__init__.py").touch()
    (folder / "training_args.py").write_text(textwrap.dedent(LIBRARY))
    monkeypatch.syspath_prepend(folder.parent)
    for name in ("transformers", "transformers.training_args"):
        monkeypatch.setitem(sys.modules, name, None)  # So that it is forgotten afterwards.
        del sys.modules[name]
    loader = LOADERS["torch"].replace("torch.utils.data.DataLoader(Rows(), 2)", call)
    patched, _ = tuned(script(loader, "from transformers.training_args import *"), offers=False)
    assert "".join(expected.split()) in "".join(patched[".py"].split())


def test_memory_is_pinned_only_where_there_is_a_gpu(monkeypatch):
    assert "pin_memory" not in tuned(script("torch"), offers=False)[0][".py"]
    monkeypatch.setattr("dsource.profiling.tuning.loaders.torch.gpu", lambda: "meta")
    assert "pin_memory=True" in tuned(script("torch"), offers=False)[0][".py"]
