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
