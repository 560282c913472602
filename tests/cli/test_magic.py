"""`%%dsource` and results in a real kernel, which all these tests share."""

import ast
import json
import os
import sys
import time
from types import SimpleNamespace

import pytest
from jupyter_client import KernelManager

pytestmark = [pytest.mark.skipif(sys.platform != "linux", reason="uses signals"), pytest.mark.xdist_group("kernel")]

SETUP = """\
import os, signal, subprocess, sys, threading, time
import keras, numpy as np, psutil, tensorflow as tf
x, y = np.random.default_rng(0).random((64, 4), "float32"), np.arange(64) % 2
model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(2, "softmax")])
model.compile("adam", "sparse_categorical_crossentropy")
open("best.keras", "w").write("trained")
child = subprocess.Popen(["sleep", "600"], start_new_session=True)

def state():
    weights = [variable.numpy().tolist() for variable in (*model.weights, model.optimizer.iterations)]
    handlers = [signal.getsignal(number) for number in (signal.SIGUSR1, signal.SIGTERM, signal.SIGURG)]
    process = [list(sys.argv), os.getcwd(), os.environ.get("PYTHONPATH"), sys.stdout, sys.stderr, os.mkdir]
    return weights, handlers, process, keras.Model.fit, get_ipython().display_pub, open("best.keras").read()
"""
ROWS = """
class Rows(keras.utils.PyDataset):
    def __len__(self):
        return 50

    def __getitem__(self, index):
        time.sleep(0.02)
        return x[:8], y[:8]
"""


class Kernel:
    def __init__(self, manager, folder):
        self.manager, self.folder = manager, folder
        self.client = manager.client()
        self.client.start_channels()
        self.client.wait_for_ready(60)

    def run(self, code, *, interrupt_at=None):
        """Return the cell's number, printed text, last value and error. `interrupt_at` is a text to wait for."""
        cell = SimpleNamespace(printed="", value={})

        def collect(message):
            if message["msg_type"] == "stream":
                cell.printed += message["content"]["text"]
                if interrupt_at and interrupt_at in message["content"]["text"]:
                    self.manager.interrupt_kernel()
            elif message["msg_type"] == "execute_result":
                cell.value = message["content"]["data"]

        reply = self.client.execute_interactive(code, output_hook=collect, timeout=120, stop_on_error=False)["content"]
        cell.number, cell.error = reply["execution_count"], reply.get("ename")
        return cell

    def succeed(self, code):
        cell = self.run(code)
        assert cell.error is None, (cell.error, cell.printed)
        return cell

    def value(self, expression):
        return json.loads(ast.literal_eval(self.succeed(f"import json; json.dumps({expression})").value["text/plain"]))

    def result(self):
        return json.loads(self.value("dsource_result.to_json()"))


@pytest.fixture(scope="module")
def kernel(tmp_path_factory):
    folder, own = tmp_path_factory.mktemp("project"), tmp_path_factory.mktemp("kernel")
    # Over TCP, another process could take a port between its choice and the kernel's start.
    manager = KernelManager(connection_file=str(own / "connection.json"), transport="ipc", ip=str(own / "s"))
    manager.kernel_spec.argv = [sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}"]
    # As a user's kernel: TensorFlow logs, and ipykernel shows what native code prints, which it skips under pytest.
    hidden = ("TF_CPP_MIN_LOG_LEVEL", "PYTEST_CURRENT_TEST")
    environment = {name: os.environ[name] for name in os.environ if name not in hidden} | {"IPYTHONDIR": str(own)}
    manager.start_kernel(cwd=folder, env=environment)
    try:
        kernel = Kernel(manager, folder)
        kernel.succeed("%load_ext dsource\nimport sys\nassert not {'keras', 'tensorflow'} & set(sys.modules)")
        kernel.succeed(SETUP)
        kernel.rows_cell = kernel.succeed(ROWS).number
        yield kernel
        kernel.run("child.kill()")
        kernel.client.stop_channels()
    finally:
        manager.shutdown_kernel(now=True)


def test_profile_names_the_cell_and_leaves_the_kernel_as_it_was(kernel):
    kernel.succeed("""
ticks, ticking = 0, True
def tick(path=os.path.abspath("ticks")):
    global ticks
    while ticking:
        with open(path, "a") as file:
            ticks += file.write(".")
        time.sleep(0.05)
thread, lock = threading.Thread(target=tick), threading.Lock()
thread.start()
before = state()
""")
    cell = kernel.succeed("""%%dsource profile --duration 1s
log = open("log", "w")
helper = subprocess.Popen(["sleep", "600"])
signal.signal(signal.SIGUSR1, print)
sys.argv = ["other"]
os.mkdir("other")
os.chdir("other")
with lock:
    model.fit(Rows(), epochs=100)
    reached = True
model.save("best.keras")
""")
    choke = kernel.result()["choke"]
    assert (choke["file"], choke["line"], choke["source"]) == (f"In[{kernel.rows_cell}]", 7, "time.sleep(0.02)")
    for shown in (cell.value["text/html"], " ".join(cell.value["text/plain"].split())):
        assert f"cell In[{kernel.rows_cell}], line 7" in shown
        assert "ipykernel" not in shown

    kernel.succeed("ticking = False\nthread.join()\nlog.write('later')\nlog.close()")
    assert kernel.value("[state() == before, lock.locked(), 'reached' in globals()]") == [True, False, False]
    assert kernel.value("[psutil.Process(p.pid).status() for p in (child, helper)]") == ["sleeping", "sleeping"]
    kernel.succeed("helper.kill()")
    assert (kernel.folder / "log").read_text() == "later"
    assert len((kernel.folder / "ticks").read_text()) == kernel.value("ticks")


def test_check_gives_the_lines_of_earlier_cells_and_runs_no_handler(kernel):
    built = kernel.succeed("""%%time
data = tf.data.Dataset.from_tensor_slices((x, y))
data = data.shuffle(64).cache("cached")
data = data.batch(8)
before = state()
""")
    cell = kernel.succeed("""%%dsource check
%%capture
try:
    model.fit(data, epochs=2)
finally:
    finished = True
    model.save("best.keras")
""")
    [finding] = kernel.result()["findings"]
    assert (finding["file"], finding["line"]) == (f"In[{built.number}]", 3)
    assert finding["source"] == 'data = data.shuffle(64).cache("cached")'
    assert f"In[{cell.number}]" in cell.value["text/html"]
    assert kernel.value("[state() == before, 'finished' in globals()]") == [True, False]
    assert list(kernel.folder.glob("cached*")) == []
    assert kernel.value("len(model.fit(data, epochs=2, verbose=0).history['loss'])") == 2

    shown = kernel.succeed("import dsource.profiling\ndsource.profiling.check(data)").value
    assert f"cell In[{built.number}], line 3" in shown["text/html"]


def test_tune_takes_its_flags(kernel):
    cell = kernel.succeed("""%%dsource tune --step-time 1ms --duration 1s --json tune.json
model.fit(tf.data.Dataset.from_tensor_slices((x, y)).batch(8))
""")
    assert "profiler_session" not in cell.printed
    assert "dsource tune" in cell.value["text/html"]
    assert "native" in kernel.run("os.write(2, b'native'); time.sleep(60)", interrupt_at="native").printed
    assert json.loads((kernel.folder / "tune.json").read_text()) == kernel.result()


def test_an_interrupt_stops_the_run_and_leaves_the_kernel_as_it_was(kernel):
    kernel.succeed("""
class Announcing(Rows):
    reads = 0
    def __getitem__(self, index):
        Announcing.reads += 1
        if state()[0] != before[0] and not hasattr(Announcing, "has_announced"):
            Announcing.has_announced = print("training", flush=True)
        return super().__getitem__(index)
before = state()
""")
    cell = kernel.run(
        "%%dsource profile -v --duration 20s\nmodel.fit(Announcing())\nreached = 1", interrupt_at="training"
    )
    assert cell.error == "KeyboardInterrupt"
    reads = kernel.value("Announcing.reads")
    time.sleep(0.3)
    assert kernel.value("[Announcing.reads, state() == before, 'reached' in globals()]") == [reads, True, False]
    assert kernel.value("len(model.fit(x, y, verbose=0).history['loss'])") == 1


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("%%dsource train\npass", "Write %%dsource profile"),
        ("%%dsource check --nothing\npass", "No such option"),
        ("%%dsource check\npass", "ended without calling Model.fit"),
        ("%%dsource check\n\n1 / 0", "cell In[{}], line 3\n    1 / 0"),
        ("%%dsource check\nmodel.train_on_batch(x, y)", "training in a loop"),
    ],
)
def test_a_mistake_is_explained_and_fails_the_cell(kernel, code, expected):
    cell = kernel.run(code)
    assert cell.error == "UsageError"
    assert expected.format(cell.number) in cell.printed
