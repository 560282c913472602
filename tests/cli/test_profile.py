import json
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
from click.testing import CliRunner
from rich.console import Console

from dsource.cli.main import COMMANDS, main
from dsource.profiling import Profile
from dsource.profiling.render.profile import render_profile

SAMPLE = Path(__file__).parents[1] / "profiling" / "reports" / "samples" / "profile.json"
DATA = """
    import time
    import keras, numpy as np, tensorflow as tf

    x, y = np.ones((64, 3), "float32"), np.arange(64) % 2

    def batches(delay=0.05):
        print("chatter")
        for _ in range(1000):
            time.sleep(delay)
            yield x[:8], y[:8]

    class Pages(keras.utils.PyDataset):
        def __len__(self):
            return 8
        def __getitem__(self, index):
            return x[:8], y[:8]

    def network():
        model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(2, "softmax")], name="net")
        model.compile("sgd", "sparse_categorical_crossentropy")
        return model
"""


@pytest.fixture
def script(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])

    def write(ending=""):
        path = tmp_path / f"{tmp_path.name}.py"
        path.write_text(textwrap.dedent(DATA) + ending)
        return path

    return write


def profile(*arguments):
    return CliRunner().invoke(main, ["profile", "--duration", "0.4s", *map(str, arguments)])


def test_json_on_standard_output_has_the_fixed_keys_and_nothing_else(script):
    # Long enough for further rounds to outweigh one that a busy machine has spoilt.
    done = profile(f"{script()}:batches", "--step-time", "2ms", "--duration", "3s", "--json", "-", "--max-stall", "0.1")
    result = json.loads(done.stdout)
    assert done.exit_code == 1
    assert (result["schema"], result["verdict"], result["epoch_length"]) == (1, "input-bound", None)
    times = result["step_ms"]
    assert result["stall_fraction"] == pytest.approx(1 - times["dummy"] / times["real"])
    assert result["choke"].keys() >= {"stage", "function", "file", "line", "cause"}
    assert "chatter" in done.stderr


@pytest.mark.parametrize(
    "data", ["x, y, batch_size=8", "Pages()", "batches(0)", "tf.data.Dataset.from_tensors((x[:8], y[:8]))"]
)
def test_a_script_is_profiled_at_its_fit(script, tmp_path, data):
    done = profile(script(f"network().fit({data}, steps_per_epoch=1, epochs=4)"), "--json", tmp_path / "run.json")
    assert done.exit_code == 0, done.output
    result = json.loads((tmp_path / "run.json").read_text())
    assert (result["consumer"], result["batch_size"]) == ("net", 8)
    assert done.stdout.startswith("The run will take")


def test_per_example_methods_can_be_timed(script):
    path = script()
    done = profile(f"{path}:Pages", "--model", f"{path}:network", "--method", "loop", "--clip-norm", "1", "--json", "-")
    assert "per_example" in json.loads(done.stdout)["consumer"]


def test_the_demo_comes_with_a_model_and_fits_one_screen(monkeypatch):
    for method in ("cores_taken", "cores_stolen"):  # Each adds a note on a busy machine.
        monkeypatch.setattr(f"dsource.profiling.probes.cpu.Crowding.{method}", lambda self: 0.0)
    done = profile("demo")
    assert done.exit_code == 0, done.output
    assert "lenet5" in done.stdout
    assert done.stdout.split(":")[0] in ("Input-bound", "Compute-bound", "Inconclusive")
    assert len(done.stdout.splitlines()) <= 30


def test_fashion_mnist(fashion_mnist):
    result = json.loads(profile(fashion_mnist, "--model", "lenet5", "--batch-size", "64", "--json", "-").stdout)
    assert (result["epoch_length"], result["batch_size"], result["findings"]) == (60_000, 64, [])
    assert [stage["stage"] for stage in result["stages"]] == ["IdxSource"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["nowhere"], "Unknown target"),
        (["demo", "--model", "lenet6"], "Unknown model"),
        (["demo", "--step-time", "soon"], "12ms"),
        (["demo", "--model", "mlp", "--step-time", "1ms"], "not both"),
        (["demo", "--device", "gpu:99"], "There is no gpu:99"),
        (["demo", "--step-time", "1ms", "--clip-norm", "1"], "Add --model"),
        (["demo", "--json", "no/such/folder.json"], "does not exist"),
        (["{}:batches", "--max-stall", "0.1"], "needs a step"),
        (["{}:batches", "--set", "delay=-1"], "time.sleep(delay)"),
        (["{}"], "without calling Model.fit"),
    ],
)
def test_bad_input_gets_a_short_message_and_status_2(script, arguments, message):
    done = profile(*(argument.format(script()) for argument in arguments))
    assert done.exit_code == 2
    assert message in done.stderr
    assert "Traceback" not in done.stderr
    assert not done.stdout


def test_ctrl_c_stops_a_stuck_pipeline(tmp_path):
    (tmp_path / "stuck.py").write_text(
        "import sys, time, tensorflow as tf\n"
        "def block():\n"
        "    print('stuck', file=sys.stderr, flush=True)\n"
        "    time.sleep(600)\n"
        "    yield 0\n"
        "data = tf.data.Dataset.from_generator(block, output_signature=tf.TensorSpec((), tf.int32))\n"
    )
    command = [sys.executable, "-m", "dsource.cli", "profile", "stuck.py:data"]

    def handle_interrupts():
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    with subprocess.Popen(
        command, cwd=tmp_path, stderr=subprocess.PIPE, text=True, preexec_fn=handle_interrupts
    ) as run:
        try:
            assert run.stderr.readline() == "stuck\n", "TensorFlow's start-up messages are hidden"
            run.send_signal(signal.SIGINT)
            assert run.wait(60) == 130
        finally:
            run.kill()


def test_help_imports_neither_tensorflow_nor_keras(tmp_path):
    code = f"""
import sys
from dsource.cli.main import main
for command in {[[], *([name] for name in COMMANDS)]}:
    main([*command, "--help"], standalone_mode=False)
sys.exit(bool({{"tensorflow", "keras"}} & set(sys.modules)))
"""
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True, capture_output=True)


def test_markup_and_escape_codes_in_names_stay_text():
    stored = json.loads(SAMPLE.read_text())
    stored["choke"]["source"] = "[bold]x[/bold] \x1b[2J"
    console = Console(width=80, record=True)
    console.print(render_profile(Profile.from_dict(stored)))
    assert r"[bold]x[/bold] \x1b[2J" in console.export_text()


def test_the_report_leads_with_the_answer():
    result = Profile.from_dict(json.loads(SAMPLE.read_text()))
    console = Console(width=80, record=True)
    console.print(render_profile(result))
    text = console.export_text()
    assert text.startswith("Input-bound")
    assert text.index(result.choke.source[:30]) < text.index("Own time")


@pytest.mark.parametrize(("height", "hides"), [(24, True), (60, False)])
def test_a_long_pipeline_fits_the_screen(height, hides):
    stored = json.loads(SAMPLE.read_text())
    stored["stages"] = [stored["stages"][0] | {"id": number} for number in range(30)]
    console = Console(width=80, height=height, force_terminal=True, record=True)
    console.print(render_profile(Profile.from_dict(stored)))
    text = console.export_text()
    assert text.count("\n") < height
    assert ("cheaper stages" in text) == hides
