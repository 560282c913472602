import dataclasses
import json
from pathlib import Path

import pytest
from click.testing import CliRunner
from rich.console import Console

from dsource.cli.main import main
from dsource.profiling import load_report
from dsource.profiling.render.tuning import render_tuning
from dsource.profiling.tuning import tuner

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
    monkeypatch.setattr(tuner, "_profile", lambda *arguments: None)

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


def test_unbatched_data_is_batched_for_a_model(tune, fake_times):
    fake_times(lambda plan: 1.0)
    found = tune(SCRIPT.format("data").replace("data = data.batch(4)\n", ""))
    assert found["step_ms"] > 0
    assert ".batch(32) added" in found["notes"][-1]
