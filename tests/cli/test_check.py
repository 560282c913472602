import json
import sys

import pytest
from click.testing import CliRunner

from dsource.cli.main import main

DATA = """\
import numpy as np
import tensorflow as tf

x, y = np.random.default_rng(0).random((120, 64), "float32"), np.arange(120) % 3
rows = tf.data.Dataset.from_tensor_slices((x, y))
sound = rows.shuffle(120).batch(8)
frozen = rows.shuffle(120).cache().batch(8)
leaky = sound.map(lambda x, y: (x, x[:, 5]))
print("loaded")
"""
FIT = """\
import keras
model = keras.Sequential([keras.layers.Dense(3)])
model.compile(loss=keras.losses.SparseCategoricalCrossentropy(from_logits=True))
model.fit({})
"""


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "checked_rows.py").write_text(DATA)
    yield lambda *arguments: CliRunner().invoke(main, ["check", "--duration", "60m", "--timeout", "60m", *arguments])
    sys.modules.pop("checked_rows", None)


def test_findings_exit_with_1_and_give_the_line(run):
    result = run("checked_rows.py:frozen", "--json", "-")
    (finding,) = json.loads(result.stdout)["findings"]
    assert (result.exit_code, finding["code"], finding["line"]) == (1, "frozen-order", 7)
    assert finding["file"].endswith("checked_rows.py")


def test_sound_or_ignored_exits_with_0(run):
    result = run("checked_rows.py:sound")
    assert (result.exit_code, result.stdout.splitlines()[0]) == (0, "No findings in checked_rows.py:sound")
    assert run("checked_rows.py:frozen", "--ignore", "frozen-order").exit_code == 0


def test_a_suspicion_exits_with_1_only_when_strict(run):
    result = run("checked_rows.py:leaky", "--json", "-")
    report = json.loads(result.stdout)
    assert (result.exit_code, report["findings"], report["suspicions"][0]["code"]) == (0, [], "target-leak")
    assert run("checked_rows.py:leaky", "--strict").exit_code == 1
    assert run("checked_rows.py:sound", "--strict").exit_code == 0


def test_an_unknown_code_exits_with_2(run):
    result = run("checked_rows.py:sound", "--ignore", "leak")
    assert (result.exit_code, "split-leak" in result.stderr) == (2, True)


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("sound, validation_data=rows.take(40).batch(8)", ("split-leak", 13)),
        ("x, y, batch_size=8, shuffle=False", ("frozen-order", 13)),
        ("sound, steps_per_epoch=14, epochs=2", ("steps-mismatch", 13)),
    ],
    ids=["validation-data", "arrays", "steps"],
)
def test_a_script_is_checked_as_fit_would_read_it(run, tmp_path, arguments, expected):
    (tmp_path / "train.py").write_text(DATA + FIT.format(arguments))
    findings = json.loads(run("train.py", "--json", "-").stdout)["findings"]
    assert [(finding["code"], finding["line"]) for finding in findings] == [expected]


def test_the_order_that_keras_repeats_is_only_suspected(run, tmp_path):
    import keras

    (tmp_path / "train.py").write_text(DATA + FIT.format("x, y, batch_size=8"))
    result = run("train.py", "--json", "-")
    messages = [doubt["message"] for doubt in json.loads(result.stdout)["suspicions"]]
    has_the_bug = keras.__version__.startswith("3.16.")
    assert (result.exit_code, len(messages)) == (0, has_the_bug)
    assert all(f"Keras {keras.__version__}" in message and "Keras 3.15" in message for message in messages)


LOOP = """\
import torch
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

torch.manual_seed(0)
x, y = torch.rand(200, 16), torch.randint(2, [200])
rows = TensorDataset(x[:160], y[:160])
sampler = DistributedSampler(rows, 1, 0)
train, valid = DataLoader(rows, 16, sampler=sampler), DataLoader(TensorDataset(x[START:], y[START:]), 16)
model = torch.nn.Linear(16, 2)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for epoch in range(5):
    BEFORE
    for batch, labels in train:
        INSIDE
        torch.nn.functional.cross_entropy(model(batch), labels).backward()
        optimizer.step()
    with torch.no_grad():
        for batch, labels in valid:
            model(batch)
"""
SHUFFLED = "train = list(train) if epoch == 0 else train; import random; random.shuffle(train)"


def alarms(result):
    report = json.loads(result.stdout)
    return [(each["code"], each["line"]) for each in report["findings"] + report["suspicions"]]


@pytest.mark.parametrize(
    ("start", "before", "inside", "expected"),
    [
        (160, "sampler.set_epoch(epoch)", "pass", []),
        (160, "pass", "pass", [("frozen-order", 8)]),
        (140, "sampler.set_epoch(epoch)", "pass", [("split-leak", 8)]),
        (160, "train = DataLoader(rows, 16, sampler=torch.randperm(160).tolist())", "pass", []),
        (160, SHUFFLED, "batch *= 0.99", [("source-mutated", 14)]),
    ],
    ids=["sound", "no-set-epoch", "leak", "new-loaders", "changed-in-the-loop"],
)
def test_an_own_loop_is_checked_with_what_it_does_itself(run, tmp_path, start, before, inside, expected):
    pytest.importorskip("torch")
    script = LOOP.replace("START", str(start)).replace("BEFORE", before).replace("INSIDE", inside)
    (tmp_path / "train.py").write_text(script)
    assert alarms(run("train.py", "--json", "-")) == expected


def test_a_score_on_the_training_set_is_no_finding(run, tmp_path):
    pytest.importorskip("torch")
    script = LOOP.replace("TensorDataset(x[START:], y[START:])", "rows").replace("BEFORE", "sampler.set_epoch(epoch)")
    (tmp_path / "train.py").write_text(script.replace("INSIDE", "pass"))
    result = run("train.py", "--json", "-")
    assert (result.exit_code, alarms(result)) == (0, [("split-leak", 6)])


def test_a_loop_with_no_loader_still_has_its_loss_checked(run, tmp_path):
    pytest.importorskip("torch")
    step = "    torch.nn.functional.l1_loss(model(x)[:, :1], x[:, 0]).backward()\n    optimizer.step()\n"
    (tmp_path / "train.py").write_text(LOOP.replace("START", "160").partition("    BEFORE")[0] + step)
    assert alarms(run("train.py", "--json", "-")) == [("target-shape", 12)]


def test_a_later_fit_is_checked_too(run, tmp_path):
    second = "model.fit(sound, validation_data=rows.take(40).batch(8))\n"
    (tmp_path / "train.py").write_text(DATA + FIT.format("sound, epochs=50") + second)
    assert alarms(run("train.py", "--json", "-")) == [("split-leak", 14)]
