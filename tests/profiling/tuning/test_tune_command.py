import contextlib
import dataclasses
import importlib.util
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner
from rich.console import Console

from dsource import Mode
from dsource.cli.main import main
from dsource.profiling import load_report
from dsource.profiling.render.tuning import headline, render_tuning
from dsource.profiling.reports.profile import Waste
from dsource.profiling.tuning import conclusions, proof, tuner
from dsource.profiling.tuning.patcher import Script
from dsource.profiling.tuning.proof import NotProved, Proof, WrongPatch
from dsource.profiling.tuning.source.patch import Patch
from dsource.profiling.tuning.speeds import Speed

SCRIPT = """\
import keras
import numpy as np
import tensorflow as tf

x, y = np.ones((12, 2), "float32"), np.zeros((12, 1), "float32")
data = tf.data.Dataset.from_tensor_slices((x, y))
data = data.map(lambda x, y: (x * 2, y))
data = data.map(lambda x, y: (tf.ensure_shape(tf.numpy_function(np.sqrt, [x], tf.float32), [2]), y))
data = data.batch(4)
model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)])
model.compile("sgd", "mse")
model.fit({}, epochs=4)
"""


@pytest.fixture
def tune(tmp_path, monkeypatch):
    def as_searched(patch, script, mode, **_):
        return Proof(Speed(8.0, 8.0), Speed(4.0, 4.0), {mode: 3})

    monkeypatch.setattr(tuner, "_profile", lambda *arguments: None)
    monkeypatch.setattr(conclusions, "prove", as_searched)

    def run(source, *arguments, name=""):
        path = tmp_path / "train.py"
        path.write_text(source)
        options = ["--duration", "30m", "--timeout", "10m", "--json", "-"]
        result = CliRunner().invoke(main, ["tune", f"{path}{name}", *arguments, *options])
        assert result.exit_code == 0, result.output
        assert path.read_text() == source
        return json.loads(result.stdout)

    return run


def test_script_gets_edits_and_offers(tune, fake_times):
    def cost(plan):
        saved = [
            any(each.effects.runs_python for each in stage.walk()) for stage in plan.stages() if stage.kind == "cache"
        ]
        return 8.0 if not saved else 1.0 if any(saved) else 4.0

    fake_times(cost)
    found = tune(SCRIPT.format("data"))
    assert (found["epochs"], found["gain"], found["end_to_end_gain"]) == (4, 2, 2)
    ((change,), (offer,)) = found["changes"], found["offers"]
    assert [(edit["line"], edit["code"]) for edit in change["edits"]] == [(7, ".cache()")]
    assert (offer["switch"], offer["gain"], offer["edits"][0]["line"]) == ("--cache-python", 4, 9)
    assert "+data = data.map(lambda x, y: (x * 2, y)).cache()\n" in found["diff"]
    assert not found["applied"]


def caching_wins(plan):
    return 1.0 if any(stage.kind == "cache" for stage in plan.stages()) else 4.0


@pytest.mark.parametrize(
    ("outcome", "listed_under"),
    [(NotProved("No."), "changes"), (WrongPatch("No."), "offers"), (Proof(Speed(1.0), Speed(0.99), {}), "rejected")],
)
def test_only_a_proved_gain_is_applied(tune, fake_times, monkeypatch, outcome, listed_under):
    def prove(*_, **__):
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    fake_times(caching_wins)
    monkeypatch.setattr(conclusions, "prove", prove)
    found = tune(SCRIPT.format("data"), "--apply", "--step-time", "1ms")
    assert (found["diff"], found["applied"]) == (None, False)
    assert found[listed_under][0]["rewrite"] == "cache"
    assert bool(found["changes"]) == (found["gain"] > 1) == (listed_under == "changes")


def test_a_change_that_fails_its_proof_does_not_cost_a_larger_one(tune, fake_times, monkeypatch):
    def cost(plan):
        return caching_wins(plan) / (1 + any("num_parallel_calls" in stage.arguments for stage in plan.stages()))

    def prove(patch, script, mode, **_):
        if b"num_parallel_calls" in patch.changes[0].after:
            raise WrongPatch("No.")
        return Proof(Speed(4.0), Speed(1.0), {mode: 3})

    fake_times(cost)
    monkeypatch.setattr(conclusions, "prove", prove)
    found = tune(SCRIPT.format("data"), "--step-time", "1ms")
    assert [change["rewrite"] for change in found["changes"]] == ["cache"]
    assert (found["offers"][0]["rewrite"], found["offers"][0]["obstacle"]) == ("parallel-map", "No.")
    assert ".cache()" in found["diff"] and "num_parallel_calls" not in found["diff"]


def test_a_notebook_gets_code_to_paste(tmp_path, tune, fake_times):
    fake_times(caching_wins)
    path = tmp_path / "train.ipynb"
    text = json.dumps({"cells": [{"cell_type": "code", "source": "%env A=1\n" + SCRIPT.format("data")}]})
    path.write_text(text)
    result = CliRunner().invoke(main, ["tune", str(path), "--apply", "--step-time", "1ms", "--duration", "30m"])
    assert result.exit_code == 0, result.output
    assert "\ndata = data.map(lambda x, y: (x * 2, y)).cache()\n" in result.stdout
    assert "does not edit notebooks" in " ".join(result.stdout.split())
    assert path.read_text() == text


def test_the_slow_line_is_named_where_nothing_helps():
    tuning = load_report(Path(__file__).with_name("tune_schema_1.json"))
    profile = load_report(Path(__file__).parents[1] / "reports" / "samples" / "profile.json")
    assert conclusions.with_profile(tuning, profile).notes == tuning.notes
    unhelped = conclusions.with_profile(dataclasses.replace(tuning, changes=(), offers=()), profile)
    assert unhelped.choke == profile.choke
    assert "No rewrite" in unhelped.notes[-1]


def test_other_waste_is_offered_with_its_gain():
    tuning = load_report(Path(__file__).with_name("tune_schema_1.json"))
    profile = load_report(Path(__file__).parents[1] / "reports" / "samples" / "profile.json")
    waste = Waste(kind="padding", share=0.75, file="t.py", line=3, fix="Pad less.")
    offer = conclusions.with_profile(tuning, dataclasses.replace(profile, waste=(waste,))).offers[-1]
    assert (offer.end_to_end_gain, offer.edits[0].instruction, offer.switch) == (4, "Pad less.", None)


SLOW = """\
# coding: latin-1
import time
import numpy as np
import tensorflow as tf
ROWS = np.random.default_rng().random((6, 2), "float32")  # \xe9
def fetch(row):
    time.sleep(0.01)
    return row
def rows():
    ds = tf.data.Dataset.from_tensor_slices(ROWS).shuffle(6)
    ds = ds.map(lambda row: tf.ensure_shape(tf.numpy_function(fetch, [row], tf.float32), [2]))
    return ds.batch(2).map(lambda x: (x + tf.random.normal(()), x))
"""
LOOP = """\
import keras
from rows import rows
model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(2)])
model.compile("sgd", "mse")
with open("starts.log", "a") as log:
    log.write("x")
model.fit(rows(), epochs=5)
model.save("best.keras")
"""


def test_the_patch_runs_in_fresh_processes_and_is_applied_through_a_link(tmp_path, fake_times, monkeypatch):
    fake_times(caching_wins)
    monkeypatch.setattr(tuner, "_profile", lambda *arguments: None)
    # The processes really time it, but no gain is asked of them.
    monkeypatch.setattr(Speed, "beats", lambda *_: True)
    monkeypatch.setattr(conclusions, "_LONGEST_PROOF", 0.1)
    monkeypatch.chdir(tmp_path)
    monkeypatch.delitem(sys.modules, "rows", raising=False)
    old = SLOW.replace("\n", "\r\n").encode("latin-1")
    Path("real.py").write_bytes(old)
    Path("rows.py").symlink_to("real.py")
    Path("train.py").write_text(LOOP)
    options = ["--apply", "--cache-python", "--step-time", "1ms", "--duration", "30m", "--timeout", "10m"]
    result = CliRunner().invoke(main, ["tune", "train.py", *options, "--json", "-", "--html", "out.html"])
    del sys.modules["rows"]
    assert result.exit_code == 0, result.output
    found = json.loads(result.stdout)
    assert found["applied"], found
    assert found["gain"] <= 5
    assert found["diff"].startswith("--- a/real.py\n")
    assert "ds-added" in Path("out.html").read_text().partition("</style>")[2]
    assert Path("rows.py").is_symlink()
    assert b"[2])).cache()" in Path("real.py").read_bytes() or b"ds = ds.cache()" in Path("real.py").read_bytes()
    assert Path("real.py").read_bytes().startswith(old[: old.index(b"    ds = tf")])
    assert not Path("starts.log").exists()
    assert not Path("best.keras").exists()


WAITING = """\
import time
import torch, yaml

config = {"workers": 0} | yaml.safe_load(open("run.yaml"))


class Rows(torch.utils.data.Dataset):
    def __len__(self):
        return 16

    def __getitem__(self, index):
        time.sleep(0.03)
        return torch.full((2,), float(index)) + torch.rand(2), index


loader = torch.utils.data.DataLoader(Rows(), batch_size=4, shuffle=True, num_workers=config["workers"])
model = torch.nn.Linear(2, 1)
optimizer = torch.optim.SGD(model.parameters(), 0.0)
matching = 0
for epoch in range(5):
    for x, y in loader:
        model(x).mean().backward()
        optimizer.step()
        matching += int((x[:, 0].floor() == y).sum())
torch.save(model.state_dict(), "best.pt")
print(loader.num_workers > 0, matching)
"""


@pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="needs PyTorch")
def test_a_real_apply_from_end_to_end(tmp_path):
    """Nothing is faked. The examples only wait, so workers win on any machine."""

    def run(*arguments):
        done = subprocess.run([sys.executable, *arguments], cwd=tmp_path, capture_output=True, text=True, timeout=300)
        assert done.returncode == 0, done.stderr
        return done.stdout

    (tmp_path / "train.py").write_text(WAITING)
    (tmp_path / "run.yaml").write_text("workers: 0  # few\n")
    found = json.loads(run("-m", "dsource.cli", "tune", "train.py", "--apply", "--duration", "15s", "--json", "-"))
    assert found["applied"], found
    assert re.fullmatch(r"workers: [1-9]  # few\n", (tmp_path / "run.yaml").read_text())
    assert sorted(path.name for path in tmp_path.iterdir()) == ["run.yaml", "train.py"]
    assert run("train.py") == "True 80\n"


def test_a_patch_that_something_overrides_is_not_proved():
    class Unchanged:
        def send(self, question):
            assert question[0] == "present"

        def poll(self, seconds):
            return True

        def recv(self):
            return {("num_workers", 0)}

    facts = {"texts": {}, "made": [], "folder": Path(), "load_seconds": 0, "load_bytes": 0}
    script = Script(**facts, start=lambda texts: contextlib.nullcontext(Unchanged()))
    options = {"trainer": None, "seconds": 1, "timeout": 1, "reorder": False, "only_caches": False}
    with pytest.raises(WrongPatch, match="still does not give the loader `num_workers=2`"):
        proof.prove(Patch(()), script, Mode.TRAIN, wanted={"num_workers": 2}, **options)


def test_the_commands_own_process_leaves_gpu_memory_to_the_proofs(tune, monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "true")
    made_up_device = (
        "import os\n"
        "assert os.environ['TF_FORCE_GPU_ALLOW_GROWTH'] == 'true', 'TensorFlow takes all the memory'\n"
        "assert os.environ['XLA_PYTHON_CLIENT_PREALLOCATE'] == 'false', 'JAX takes all the memory'\n"
    )
    assert tune(made_up_device + SCRIPT.format("x, y"), "--step-time", "1ms")["before_ms"] > 0
    assert os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] == "true"


def test_arrays_have_nothing_to_rewrite(tune):
    found = tune(SCRIPT.format("x, y"), "--step-time", "1ms")
    assert not found["changes"]
    assert "nothing to rewrite: the data is arrays" in found["notes"][0]


def test_generator_has_nothing_to_rewrite(tune):
    found = tune("import numpy\ndef batches():\n    yield from [numpy.ones((2, 3))] * 5\n", name=":batches")
    assert found["before_ms"] > 0
    assert "Python code" in found["notes"][0]


def test_bad_budget_is_refused_at_once():
    result = CliRunner().invoke(main, ["tune", "nowhere.py", "--memory-budget", "lots"])
    assert result.exit_code == 2
    assert "not an amount of memory" in result.output


def test_stored_result_opens_and_renders_as_plain_text():
    tuning = load_report(Path(__file__).with_name("tune_schema_1.json"))
    console = Console(width=200, record=True)
    console.print(render_tuning(dataclasses.replace(tuning, notes=("[red]\x1b[2J",))))
    text = console.export_text()
    assert "faster input" in text.splitlines()[0]
    assert tuning.changes[0].edits[0].source in text
    assert "[red]\\x1b[2J" in text


def test_a_gain_from_overlap_alone_is_not_called_faster_input():
    tuning = load_report(Path(__file__).with_name("tune_schema_1.json"))
    text = headline(dataclasses.replace(tuning, gain=0.9, end_to_end_gain=1.5))
    assert "faster input" not in text
    assert text.endswith("1.50×.")


def test_unbatched_data_is_batched_for_a_model(tune, fake_times):
    fake_times(lambda plan: 1.0)
    found = tune(SCRIPT.format("data").replace("data = data.batch(4)\n", ""))
    assert found["step_ms"] > 0
    assert ".batch(32) added" in found["notes"][-1]
