import linecache
import os
import subprocess
import sys
import textwrap

import keras
import numpy as np
import pytest
from click.testing import CliRunner
from PIL import Image

from dsource import DsourceError, MissingModeError
from dsource.cli.main import main
from dsource.cli.scripts.loading import load_object
from dsource.cli.target import load_target
from dsource.inputs import open_inputs

DATA = """
import sys
import keras, numpy as np, tensorflow as tf
from dsource import DataSource
from target_neighbour import SIZE

class Source(DataSource):
    def __init__(self, size=SIZE):
        self.size = size
    def get_inputs(self, mode, batch_size=None):
        return tf.data.Dataset.range(self.size)

class Sequence(keras.utils.PyDataset):
    def __len__(self):
        return SIZE
    def __getitem__(self, index):
        return np.zeros((2, 1)), np.zeros(2)

def build(size=SIZE):
    return tf.data.Dataset.range(size)

def needy(folder):
    pass

def quits():
    sys.exit(0)

def fails():
    return build().map(lambda number: number + "text")

source, dataset, sequence = Source(), build(), Sequence()
"""
MODEL = """
import sys
import keras, numpy as np, tensorflow as tf
x, y = np.arange(20, dtype="float32")[:, None], np.arange(20) % 2
model = keras.Sequential([keras.layers.Dense(1)])
model.compile(loss="mse")
"""


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    folder = tmp_path / "my project"
    folder.mkdir()
    (folder / "target_neighbour.py").write_text("SIZE = 3")
    (folder / "target_data.py").write_text(DATA)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])
    yield folder
    for name in ("target_data", "target_neighbour"):
        sys.modules.pop(name, None)


@pytest.fixture
def script(project, guard):
    def load(body, *args):
        (project / "train.py").write_text(MODEL + textwrap.dedent(body))
        return load_target(str(project / "train.py"), {}, args)

    return load


@pytest.mark.parametrize("name", ["Source", "source", "dataset", "build", "Sequence", "sequence"])
def test_objects(name, guard):
    assert len(list(load_target(f"my project/target_data.py:{name}", {}, ()).source.get_inputs("train"))) == 3


@pytest.mark.parametrize("name", ["Source", "build"])
def test_modules_and_settings(project, monkeypatch, name, guard):
    monkeypatch.chdir(project)
    guard.folder = project
    with open_inputs(load_target(f"target_data:{name}", {"size": 5}, ()).source) as inputs:
        assert inputs.counted_length() == 5
    assert load_object("target_data.py:source") is load_object("target_data:source")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["nothing"], "Unknown target"),
        (["absent.py:data"], "no file absent.py"),
        (["absent.module:data"], "no module absent.module"),
        (["my project/target_data.py:data"], "It defines: SIZE, Source"),
        (["my project/target_data.py:SIZE"], "Cannot read"),
        (["my project/target_data.py:needy"], "--set folder="),
        (["my project/target_data.py:needy", "--set", "folder=a"], "needy returned None"),
        (["my project/target_data.py:build", "--set", "sise=2"], "It takes: size"),
        (["my project/target_data.py:dataset", "--set", "size=2"], "already built"),
        (["my project/target_data.py:dataset", "--mode", "eval"], "no eval mode"),
        (["my project/target_data.py:quits"], "sys.exit(0)"),
        (["my project/target_data.py:fails"], 'number + "text"'),
        (["my project/target_data.py"], "target_data.py:NAME"),
        (["my project"], "Found no data"),
        (["demo", "extra"], "only a script"),
    ],
)
def test_bad_targets(arguments, message):
    result = CliRunner().invoke(main, ["show", *arguments, "-o", "grid.png"])
    assert (result.exit_code, result.stdout) == (2, "")
    assert message in result.stderr


def test_show_a_file():
    np.savez("data.npz", x=np.zeros((3, 4, 4, 3), np.uint8) + np.uint8([255, 0, 0]), y=[0, 1, 0])
    result = CliRunner().invoke(main, ["show", "data.npz", "-o", "grid.png"])
    assert result.exit_code == 0, result.output
    with Image.open("grid.png") as picture:
        assert (np.asarray(picture)[..., :3] == (255, 0, 0)).all(-1).mean() > 0.3


def test_script_stops_at_fit_and_runs_no_clean_up(script, tmp_path):
    original = keras.Model.fit
    target = script(
        """
        from target_neighbour import SIZE
        if __name__ == "__main__":
            try:
                model.fit(x, y, int(sys.argv[1]) + SIZE, sample_weight=x[:, 0], validation_split=0.25, epochs=9)
            finally:
                open("went on", "w")
        """,
        "2",
    )
    assert not (tmp_path / "went on").exists()
    assert (keras.Model.fit, target.batch_size, target.fit_options) == (original, 5, {"epochs": 9})
    assert isinstance(target.model, keras.Sequential)
    assert "model.fit(" in linecache.getline(*target.fit_call)
    assert [[len(part) for part in batch] for batch in target.source.get_inputs("train")] == [[5, 5, 5]] * 3
    assert next(iter(target.source.get_inputs("eval")))[0].numpy().ravel().tolist() == [15, 16, 17, 18, 19]
    with open_inputs(target.source, "eval") as inputs:
        np.testing.assert_equal(inputs.get_examples([1]), ([[16]], [0], [16]))


def test_script_with_its_own_fit_and_a_generator(script):
    target = script(
        """
        class Own(tf.keras.Model):
            def fit(self, data):
                return super().fit(((part * 2, y) for part in data), steps_per_epoch=2)
        Own().fit([x, x])
        """
    )
    assert [batch[0][1, 0] for batch in target.source.get_inputs("train")] == [2, 2]
    with pytest.raises(MissingModeError):
        target.source.get_inputs("eval")


def test_script_whose_fit_is_a_loop_of_its_own(script):
    target = script(
        """
        import tempfile
        class Own(keras.Model):
            def fit(self, lines, patience, epochs=1):
                raise RuntimeError("trained")
        with tempfile.NamedTemporaryFile("w", buffering=1) as file:
            print("still here", file=file)
            Own().fit(tf.data.TextLineDataset(file.name), 4, epochs=2)
        """
    )
    assert list(target.source.get_inputs("train").as_numpy_iterator()) == [b"still here"]
    assert target.fit_options == {"epochs": 2}


def test_script_that_exits(script):
    with pytest.raises(DsourceError, match=r"sys\.exit\(0\) without calling Model\.fit"):
        script("sys.exit(0)")


def test_script_chooses_its_backend(project):
    pytest.importorskip("jax")
    (project / "train.py").write_text(
        'import os, sys\nos.environ["KERAS_BACKEND"] = "jax"\nsys.modules["tensorflow"] = None\n'
        "import keras, numpy as np\nprint(keras.backend.backend())\nkeras.Sequential().fit(np.ones((4, 2)), np.ones(4))"
    )
    command = [sys.executable, "-m", "dsource.cli", "show", "-v", str(project / "train.py"), "-o", "grid.png"]
    done = subprocess.run(command, capture_output=True, text=True, env={**os.environ, "KERAS_BACKEND": "tensorflow"})
    assert done.returncode == 0 and "jax" in done.stderr.splitlines(), done.stderr
