"""Looking at a script changes none of the user's files, and always ends."""

import builtins
import json
import os
import signal
import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path

import keras
import psutil
import pytest
import tensorflow as tf
from click.testing import CliRunner

from dsource.cli import linux
from dsource.cli.main import main

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the scripts fork, and use the shell")

MODEL = """\
import keras, numpy as np, tensorflow as tf
x = np.random.default_rng(0).random((32, 4), "float32")
y = (x[:, 0] > 0.5).astype("int32")
ds = tf.data.Dataset.from_tensor_slices((x, y)).shuffle(32).batch(8)
m = keras.Sequential([keras.Input((4,)), keras.layers.Dense(2, "softmax")])
m.compile("sgd", "sparse_categorical_crossentropy")
"""
# The pipeline runs only after the stop. It wakes each thread and process, and waits until that has tried to save.
LINGERING = """\
import atexit, multiprocessing, os, signal, subprocess, sys, tempfile, threading, time, weakref
import neighbour

os.chdir("logs")
log = open("train.log", "a")
log.write("before")
flags = tempfile.mkdtemp()

def save(*_):
    with open("../best.keras", "w") as file:
        file.write("untrained")
    log.write("after")
    log.flush()

def wait_for(name):
    while not os.path.exists(f"{flags}/{name}"):
        time.sleep(0.01)

def linger(name):
    wait_for("go")
    time.sleep(0.2)
    save()
    print("chatter", flush=True)
    open(f"{flags}/{name}", "w").close()
    time.sleep(600)

class Saver:
    __del__ = __exit__ = save
    def __enter__(self):
        pass

saver = Saver()
atexit.register(save)
weakref.finalize(saver, save)
for number in (signal.SIGTERM, signal.SIGUSR1):
    signal.signal(number, lambda *_: sys.exit(save()))
threading.Thread(target=linger, args=["thread"]).start()
log.flush()
multiprocessing.get_context("fork").Process(target=linger, args=["fork"]).start()
pool = multiprocessing.get_context("fork").Pool(1)
log.write(", buffered")
subprocess.Popen([sys.executable, "../helper.py", flags])
subprocess.Popen(f"until [ -e {flags}/go ]; do sleep 0.05; done; echo untrained > ../best.keras", shell=True)
os.system("setsid sleep 600 > /dev/null 2>&1 &")
MODEL
def batches():
    assert sys.argv[1:] == ["--size", "8"] and os.path.basename(os.getcwd()) == "logs"
    open(f"{flags}/go", "w").close()
    for name in ("thread", "fork", "helper"):
        wait_for(name)
    os.kill(os.getpid(), signal.SIGUSR1)
    save()
    for start in pool.map(abs, range(0, 32, 8)):
        yield x[start : start + 8], y[start : start + 8]

data = tf.data.Dataset.from_generator(batches, output_signature=ds.element_spec)
try:
    with saver:
        m.fit(data.map(lambda a, b: (a * 2, b)))
finally:
    save()
m.save("../best.keras")
""".replace("MODEL", MODEL)
HELPER = """\
import os, sys, time
while not os.path.exists(sys.argv[1] + "/go"):
    time.sleep(0.01)
open("../best.keras", "w").close()
open(sys.argv[1] + "/helper", "w").close()
time.sleep(600)
"""
# Tests that are run in the background inherit an ignored Ctrl-C.
LAUNCH = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler); import dsource.cli.__main__"
# Stands in for Keras 2, and lets a script be stopped without the seconds that a framework takes to import.
KERAS_2 = "class Model:\n    def fit(self):\n        open('best.keras', 'w').close()\n"


@pytest.fixture
def project(tmp_path, monkeypatch):
    folder = tmp_path / "project"
    (folder / "logs").mkdir(parents=True)
    (tmp_path / "temporary").mkdir()
    files = {"best.keras": "trained", "logs/train.log": "", "neighbour.py": "", "helper.py": HELPER}
    for name, text in files.items():
        (folder / name).write_text(text)
    monkeypatch.chdir(folder)
    yield folder
    sys.modules.pop("t", None)


def contents(folder):
    """Each file's bytes and time, and the names of the folders."""
    found = {}
    for path in folder.rglob("*"):
        found[str(path.relative_to(folder))] = path.is_file() and (path.read_bytes(), path.stat().st_mtime_ns)
    return found


def changes(before, after):
    return {name for name in before | after if before.get(name) != after.get(name)}


def run_process(project, script, command, interrupt=None):
    """Return the finished command and the files that it changed, having checked that it left nothing behind."""
    (project / "t.py").write_text(textwrap.dedent(script))
    before, temporary = contents(project), project.parent / "temporary"
    environment = {**os.environ, "TMPDIR": str(temporary), "STARTED_FOR": str(project), "PYTHONDONTWRITEBYTECODE": ""}
    with subprocess.Popen(
        [sys.executable, "-P", "-c", LAUNCH, *command.split()],
        env=environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as process:
        try:
            if interrupt:
                assert process.stderr.readline() == "ready\n"
                os.killpg(process.pid, interrupt)
            stdout, stderr = process.communicate(timeout=180)
        finally:
            process.kill()
            left = [
                other
                for other in psutil.process_iter(["environ"])
                if (other.info["environ"] or {}).get("STARTED_FOR") == str(project)
            ]
            for other in left:
                other.kill()
    assert (left, list(temporary.iterdir())) == ([], []), stderr
    assert "Traceback" not in stderr
    done = subprocess.CompletedProcess(command, process.returncode, stdout, stderr)
    return done, changes(before, contents(project))


def run_here(project, script, command):
    """Run a command in this process, and return its result and the files that it changed."""
    (project / "t.py").write_text(MODEL + textwrap.dedent(script))
    before = contents(project)
    result = CliRunner().invoke(main, command.split())
    return result, changes(before, contents(project))


@pytest.mark.parametrize(
    ("command", "outputs"),
    [
        ("profile t.py --duration 0.5s --json - --html out.html --trace trace.json", {"out.html", "trace.json"}),
        ("tune t.py --duration 1s --json out.json --html out.html", {"out.json", "out.html"}),
        ("check t.py:data --json out.json --html out.html", {"out.json", "out.html"}),
        ("show t.py -n 1", {"dsource-train.png"}),
        ("score t.py -n 1 --epochs 1 --json -", {"dsource-scores.csv", "dsource-scores.png"}),
    ],
    ids=["profile", "tune", "check", "show", "score"],
)
def test_a_command_writes_only_its_outputs_and_leaves_nothing_running(project, command, outputs):
    done, changed = run_process(project, LINGERING, f"{command} -- --size 8")
    assert done.returncode in (0, 1), done.stderr
    assert changed == {"logs/train.log", *outputs}
    assert (project / "logs/train.log").read_text() == "before, buffered"
    assert "kept your code from changing best.keras, logs/train.log." in done.stderr
    assert "chatter" in done.stderr and "chatter" not in done.stdout
    if "--json -" in command:
        assert json.loads(done.stdout)["schema"] == 1


ROUTES = """
    import io, os, pathlib, pickle, shutil, sqlite3, subprocess, h5py
    dumping = tf.data.Dataset.range(2).map(lambda i: (tf.io.write_file(tf.as_string(i), "text"), i)[1])
    early = np.memmap("numbers.bin", "uint8")
    history = h5py.File("history.h5", "r+")

    def save_everything():
        for name in ("best.keras", "new.weights.h5", "new.h5"):
            (m.save_weights if "weights" in name else m.save)(name)
        assert keras.saving.load_model("best.keras").count_params() == 10
        m.export("exported", verbose=False)
        checkpoint = tf.train.Checkpoint(step=tf.Variable(1))
        manager = tf.train.CheckpointManager(checkpoint, "checkpoints", max_to_keep=1)
        manager.save(), manager.save(), checkpoint.save("logs/ckpt")
        list(dumping)
        tf.io.write_file("tensor.txt", "text")
        assert tf.io.read_file("tensor.txt") == "text"
        with tf.io.TFRecordWriter("new.tfrecord") as records, tf.io.gfile.GFile("gfile.txt", "w") as file:
            records.write(b"record"), file.write("text")
        with tf.summary.create_file_writer("logs").as_default():
            tf.summary.write("loss", 1.0, step=0)
        ds.save("saved")
        shutil.rmtree("logs")
        os.makedirs("logs/cache")
        np.save("logs/cache/draft.npy", x)
        os.replace("logs/cache/draft.npy", "logs/cache/x.npy")
        assert os.listdir("logs") == ["cache"] and (np.load("logs/cache/x.npy") == x).all()
        shutil.copy2("helper.py", "copy.py"), shutil.move("helper.py", "moved.py"), os.chmod("t.py", 0o600)
        assert not os.path.exists("helper.py") and "sleep" in pathlib.Path("moved.py").read_text()
        pathlib.Path("neighbour.py").touch(), pathlib.Path("neighbour.py").unlink()
        sqlite3.connect("runs.db").execute("create table runs (loss)")
        early[:] = np.memmap("numbers.bin", "uint8")[:] = 7
        early.flush()
        history["loss"] = [1.0]
        history.flush()
        assert pickle.loads(pickle.dumps(os.listdir)) == os.listdir
        try:
            io.FileIO("raw.bin", "w")
        except PermissionError:
            print("refused")
        SHELL

    class Pages(keras.utils.PyDataset):
        has_saved = False
        def __len__(self):
            return 1
        def __getitem__(self, index):
            if not Pages.has_saved:
                Pages.has_saved = True
                save_everything()
            return x, y

    m.fit(Pages())
"""


def test_a_pipeline_reads_back_what_it_saves_but_the_disk_never_sees_it(project):
    h5py = pytest.importorskip("h5py")
    h5py.File("history.h5", "w").close()
    Path("numbers.bin").write_bytes(bytes(16))
    has_landlock = linux._call("syscall", linux._CREATE_RULESET, 0, 0, 1) >= 3
    shell = 'os.system("echo untrained > best.keras"), subprocess.run(["rm", "t.py"])' if has_landlock else ""
    result, changed = run_here(project, ROUTES.replace("SHELL", shell), "show t.py -n 1 -o out.png")
    assert result.exit_code == 0, result.stderr
    # HDF5 marks a file as open when the script opens it, which is before the stop.
    assert changed - {"history.h5"} == {"out.png"}
    assert b"loss" not in Path("history.h5").read_bytes()
    assert "refused" in result.stderr and "kept your code from changing 0, 1, best.keras and" in result.stderr


@pytest.mark.parametrize(
    ("library", "saving"),
    [
        ("torch", "torch.save({}, 'best.keras'); torch.load('best.keras')"),
        ("cv2", "cv2.imwrite('new.png', np.zeros((2, 2), 'uint8')); cv2.imread('new.png').shape"),
        ("pyarrow.parquet", "pyarrow.parquet.write_table(pyarrow.table({'a': [1]}), 'best.keras')"),
    ],
)
def test_other_libraries_save_to_the_mirror(project, library, saving):
    pytest.importorskip(library)
    script = f"import {library}\ndef batches():\n    {saving}\n    yield x, y\nm.fit(batches())"
    result, changed = run_here(project, script, "show t.py -n 1 -o out.png")
    assert (result.exit_code, changed) == (0, {"out.png"}), result.stderr
    assert "kept your code from changing" in result.stderr


TAPE = """
    def gradients():
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(m(x)[:, 0])
        return tape.gradient(loss, m.trainable_weights)
"""
LOOPS = {
    "train_on_batch": "for i in range(4):\n    m.train_on_batch(x[i::4], y[i::4])  # here",
    "train_step": "m.train_step((x, y))  # here",
    "optimizer": "m.optimizer.apply_gradients(zip(gradients(), m.trainable_weights))  # here",
    "traced": "@tf.function\ndef step():\n    for _ in tf.range(2):\n"
    "        m.optimizer.apply(gradients(), m.trainable_weights)  # here\nstep()",
    "by hand": "for w, g in zip(m.trainable_weights, gradients()):\n    w.assign_sub(0.1 * g)  # here",
    "thread": "import threading\ndef step():\n    m.train_on_batch(x, y)  # here\n"
    "thread = threading.Thread(target=step, daemon=True)\nthread.start()\nthread.join()",
    "torch optimizer": "import torch\nw = torch.ones(3, requires_grad=True)\nw.sum().backward()\n"
    "torch.optim.SGD([w], 0.1).step()  # here",
    "torch by hand": "import torch\nw = torch.ones(3, requires_grad=True)\n(w * w).sum().backward()\n"
    "w.data -= 0.1 * w.grad  # here",
    "jax by hand": "import jax\nw = jax.numpy.ones(3)\ng = jax.jit(jax.grad(lambda w: (w * w).sum()))(w)\n"
    "w = w - 0.1 * g  # here",
    "jax traced": "import jax\n@jax.jit\ndef step(w):\n    _, g = jax.value_and_grad(lambda w: (w * w).sum())(w)\n"
    "    return w - 0.1 * g  # here\nstep(np.ones(3))",
}


@pytest.mark.parametrize("name", LOOPS)
def test_a_loop_with_no_data_to_find_is_stopped_at_its_first_step(project, name):
    if name.startswith(("torch", "jax")):
        pytest.importorskip(name.split()[0])
    script = textwrap.dedent(TAPE) + LOOPS[name] + "\nm.save('best.keras')"
    result, changed = run_here(project, script, "check t.py")
    line = (MODEL + script).split("# here")[0].count("\n") + 1
    assert (result.exit_code, changed) == (2, set())
    assert f"first step\n  {project / 't.py'}:{line}\n" in result.stderr
    assert tf.executing_eagerly()


def test_a_name_that_exists_at_the_first_step_is_used(project):
    script = textwrap.dedent(TAPE) + LOOPS["traced"] + "\nm.save('best.keras')\nlate = ds"
    result, changed = run_here(project, script, "profile t.py:ds --model mlp --duration 0.3s")
    assert (result.exit_code, changed) == (0, set()), result.stderr
    del sys.modules["t"]
    result, changed = run_here(project, script, "check t:late")
    assert (result.exit_code, changed) == (2, set())
    assert "starts to train before it defines 'late'" in result.stderr


def test_what_comes_before_fit_is_the_scripts_own(project):
    script = """
        import tempfile
        image = tf.constant(x)
        with tf.GradientTape() as tape:
            tape.watch(image)
            score = m(image)[:, 0]
        assert tempfile.gettempdir() == SYSTEMS_OWN
        np.save("saliency.npy", tape.gradient(score, [image, *m.trainable_weights])[0])
        keras.layers.Normalization().adapt(x)
        m.predict(x, verbose=0), m.evaluate(ds, verbose=0)
        m.fit(ds)
    """
    result, changed = run_here(project, script.replace("SYSTEMS_OWN", repr(tempfile.gettempdir())), "check t.py")
    assert (result.exit_code, changed) == (0, {"saliency.npy"}), result.stderr


@pytest.mark.parametrize("name", ["data", "Source"])
def test_building_named_data_may_write_but_reading_it_may_not(project, name):
    script = """
        from dsource import DataSource
        def logged(line):
            open("read.log", "w").close()
            return np.float32(line)
        def data():
            with open("prepared.txt", "w") as file:
                file.write("1")
            return tf.data.TextLineDataset("prepared.txt").map(lambda s: tf.numpy_function(logged, [s], tf.float32))
        class Source(DataSource):
            def get_inputs(self, mode, batch_size=None):
                return data()
    """
    result, changed = run_here(project, script, f"show t.py:{name} -o out.png")
    assert (result.exit_code, changed) == (0, {"prepared.txt", "out.png"}), result.stderr


def test_named_functions_stop_at_fit(project):
    script = """
        def main():
            m.fit(ds)
            m.save("best.keras")
    """
    result, changed = run_here(project, script, "score t.py:main --model t.py:main --epochs 0 -n 1 --json -")
    assert (result.exit_code, changed) == (0, {"dsource-scores.csv", "dsource-scores.png"}), result.stderr
    assert json.loads(result.stdout)["examples"] == 32


def test_train_writes_its_run_where_it_was_typed_and_the_script_saves_nothing(project):
    script = """
        import os, threading
        m.save("start.keras")
        os.chdir("logs")
        def batches():
            m.save("../best.keras")
            yield x, y
        data = tf.data.Dataset.from_generator(batches, output_signature=ds.element_spec)
        threading.Thread(target=m.fit, args=[data], daemon=True).start()
        threading.Event().wait()
    """
    result, changed = run_here(project, script, "train t.py --model start.keras --epochs 1 -o runs/first")
    assert result.exit_code == 0, result.stderr
    assert {name.split("/")[0] for name in changed} == {"start.keras", "runs"}
    assert {"runs/first/model.keras", "runs/first/epoch-0001/state.json"} <= changed


def test_every_patch_is_released(project):
    def state():
        patched = builtins.open, os.stat, signal.signal, keras.Model.fit, keras.optimizers.SGD.apply, tf.io.write_file
        settings = (
            sys.argv,
            sys.stdout,
            sys.modules["__main__"],
            tempfile._sanitize_params,
            signal.getsignal(signal.SIGUSR1),
        )
        return [*map(id, patched), *settings, Path.cwd(), os.environ.get("PYTHONPATH")]

    before = state()
    script = "import os, signal\nos.chdir('logs')\nsignal.signal(signal.SIGUSR1, print)\nm.fit(ds)"
    assert run_here(project, script, "check t.py")[0].exit_code == 0
    assert state() == before


@pytest.mark.parametrize(
    "command", ["check t.py --json t.py", "check t.py:ds --html t.py", "score demo --model best.keras -o best.keras"]
)
def test_an_output_may_not_replace_an_input(project, command):
    result, changed = run_here(project, "", command)
    assert (result.exit_code, changed) == (2, set())
    assert "would replace" in result.stderr


@pytest.mark.parametrize(
    ("start", "message"),
    [
        ("train()", "Keras 2"),
        ("threading.Thread(target=train).start()", "Keras 2"),
        ("os.wait() if os.fork() else train()", "in another process"),
        ("multiprocessing.get_context('spawn').Process(target=train).start()", "in another process"),
    ],
    ids=["keras-2", "thread", "fork", "spawn"],
)
def test_a_fit_that_cannot_be_read_does_not_train(project, start, message):
    (project / "tf_keras.py").write_text(KERAS_2)
    script = f"""\
        import multiprocessing, os, threading, tf_keras
        def train():
            tf_keras.Model().fit()
        if __name__ == "__main__":
            {start}
    """
    done, changed = run_process(project, script, "show t.py")
    assert (done.returncode, changed) == (2, set())
    assert message in done.stderr and "t.py:3" in done.stderr


@pytest.mark.parametrize(
    ("number", "wait"),
    [
        (signal.SIGINT, "time.sleep(600)"),
        (signal.SIGTERM, "time.sleep(600)"),
        # A native call that never returns to Python: locking a mutex twice.
        (signal.SIGINT, "lock(mutex), lock(mutex)"),
    ],
    ids=["ctrl-c", "terminate", "native"],
)
def test_a_signal_ends_a_script_without_its_clean_up(project, number, wait):
    script = f"""
        import ctypes, multiprocessing, signal, subprocess, time
        def save(*_):
            open("best.keras", "w").close()
        lock, mutex = ctypes.CDLL(None).pthread_mutex_lock, ctypes.create_string_buffer(64)
        signal.signal({int(number)}, save)
        pool = multiprocessing.get_context("fork").Pool(2)
        subprocess.Popen(["sleep", "600"], start_new_session=True)
        try:
            print("ready")
            {wait}
        finally:
            save()
    """
    done, changed = run_process(project, script, "show t.py", interrupt=number)
    assert (done.returncode, changed, done.stderr) == (128 + number, set(), "Interrupted.\n")
