"""Real dispatcher and worker processes on loopback. Starting them imports TensorFlow, so tests share them."""

import contextlib
import json
import os
import queue
import shutil
import signal
import socket
import subprocess
import sys

import numpy as np
import psutil
import pytest
from click.testing import CliRunner

from dsource import DsourceError
from dsource.cli.main import main
from dsource.cli.service_option import serving
from dsource.inputs import open_inputs

tf = pytest.importorskip("tensorflow")

from dsource.profiling.service import served  # noqa: E402
from dsource.profiling.service.cluster import local_cluster  # noqa: E402
from dsource.profiling.service.health import SHORT_EPOCH, Service, checked_address  # noqa: E402
from dsource.profiling.service.servers import keep_to_loopback  # noqa: E402
from dsource.sources import ArraySource, ImageFolderSource  # noqa: E402

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="local workers need Linux")
Dataset = tf.data.Dataset
plain = tf.autograph.experimental.do_not_convert


@pytest.fixture(scope="module")
def cluster():
    with local_cluster(3) as cluster:
        yield cluster


@pytest.fixture
def read(cluster):
    with serving(f"grpc://{cluster.address}", None) as serve:
        yield lambda data, batch_size=None: for_training(serve, data, batch_size)


def for_training(serve, data, batch_size=None):
    with open_inputs(data, "train", batch_size) as inputs:
        return serve(inputs).dataset


def have_ended(processes):
    def is_alive(process):
        with contextlib.suppress(psutil.NoSuchProcess):
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
        return False

    for _ in range(300):
        if not any(map(is_alive, processes)):
            return True
        psutil.wait_procs(processes, timeout=0.1)
    return False


def test_each_example_arrives_once_an_epoch_in_a_new_order_despite_a_seed(read):
    dataset = read(ArraySource(np.arange(100), np.arange(100) + 100, seed=1), 8)
    assert dataset.cardinality() == 13
    epochs = [list(dataset.as_numpy_iterator()) for _ in range(3)]
    for batches in epochs:
        features, labels = map(np.concatenate, zip(*batches, strict=True))
        assert sorted(features) == list(range(100))
        assert (labels == features + 100).all()
    # The order of arrival varies anyway, so compare what the batches hold.
    assert len({frozenset(frozenset(features) for features, _ in batches) for batches in epochs}) == 3


def test_workers_agree_with_this_process_on_a_split_and_draw_their_own_numbers(read):
    split = Dataset.range(40).shuffle(40, seed=3, reshuffle_each_iteration=False).skip(10)
    draw = plain(lambda i: {"index": i, "noise": tf.random.uniform([], 0, 2**62, tf.int64)})
    tf.random.set_seed(None)
    found = list(read(split.map(draw)).repeat(2).as_numpy_iterator())
    assert sorted(row["index"] for row in found) == sorted(2 * list(split.as_numpy_iterator()))
    assert len({row["noise"] for row in found}) == 60


def test_lookup_tables_text_and_ragged_batches_travel(read):
    table = tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(["a", "b"], [1, 2]), 0)
    texts = Dataset.from_tensor_slices(["a", "a b", "b c a", "c", "b b"])
    dataset = texts.map(plain(lambda text: (table.lookup(tf.strings.split(text)), text))).ragged_batch(2)
    found = {
        text: row for rows, texts in read(dataset) for text, row in zip(texts.numpy(), rows.to_list(), strict=True)
    }
    assert found == {b"a": [1], b"a b": [1, 2], b"b c a": [2, 0, 1], b"c": [0], b"b b": [2, 2]}


def test_an_image_folder(read, tmp_path):
    for number in range(11):
        image = tf.io.encode_png(np.full((4, 4, 3), number, np.uint8))
        tf.io.write_file(str(tmp_path / "ab"[number % 2] / f"{number}.png"), image)
    dataset = read(ImageFolderSource(tmp_path, image_size=4), 4)
    found = [(round(float(x.mean()) * 255), y) for xs, ys in dataset.as_numpy_iterator() for x, y in zip(xs, ys)]  # noqa: B905
    assert sorted(found) == [(number, number % 2) for number in range(11)]
    assert dataset.cardinality() == 3


def test_a_source_may_give_the_workers_a_pipeline_without_python(read):
    class Streaming(ArraySource):
        def get_inputs(self, mode, batch_size=None):
            return [np.arange(5)]

        def _streamed_inputs(self, mode, batch_size):
            return Dataset.range(5).batch(batch_size)

    assert sorted(np.concatenate(list(read(Streaming(np.arange(5)), 2)))) == list(range(5))


def test_an_error_on_a_worker_reaches_the_reader(read, tmp_path):
    with pytest.raises(tf.errors.NotFoundError, match=r"absent\.png"):
        list(read(Dataset.from_tensor_slices([str(tmp_path / "absent.png")]).map(plain(lambda p: tf.io.read_file(p)))))


def test_batches_from_python_are_refused(read):
    with pytest.raises(DsourceError, match=r"only a tf\.data\.Dataset"):
        read([np.zeros((2, 3))])


@pytest.mark.parametrize("lost", [None, 1, 3], ids=["nothing", "an element", "a part's end"])
def test_an_epoch_with_a_gap_is_an_error(lost):
    sent = served._messages(Dataset.range(3))
    arrived = sent.filter(plain(lambda kind, number, _: number != (-1 if lost is None else lost)))
    end = Dataset.from_tensors(served._mark(served._EPOCH_END, sent))
    epoch = served._elements(sent.concatenate(arrived).concatenate(end), parts=2)
    if lost is None:
        assert list(epoch.as_numpy_iterator()) == [0, 1, 2] * 2
    else:
        with pytest.raises(tf.errors.OpError, match=SHORT_EPOCH):
            list(epoch)


def test_train_takes_as_many_steps_as_without_the_service(cluster, tmp_path):
    rng = np.random.default_rng(0)
    np.savez(tmp_path / "data.npz", x_train=rng.random((50, 3), np.float32), y_train=np.arange(50) % 2)
    flags = ["--service", cluster.address, "--epochs", "2", "--batch-size", "8", "--widths", "4", "--json", "-"]
    result = CliRunner().invoke(main, ["train", str(tmp_path / "data.npz"), *flags])
    assert result.exit_code == 0, result.output
    assert [epoch["steps"] for epoch in json.loads(result.stdout)["history"]] == [7, 7]


PIPELINE = """
import tensorflow as tf
def data():
    return tf.data.Dataset.range(64).map(lambda i: tf.fill([3], i)).cache().batch(4)
"""


def test_profile_names_the_users_stages_and_says_where_they_were_timed(cluster, tmp_path):
    (tmp_path / "served_pipeline.py").write_text(PIPELINE)
    flags = ["--service", cluster.address, "--step-time", "2ms", "--duration", "0.5s", "--json", "-"]
    result = CliRunner().invoke(main, ["profile", f"{tmp_path / 'served_pipeline.py'}:data", *flags])
    assert result.exit_code == 0, result.output
    report = json.loads(result.stdout)
    assert [stage["stage"] for stage in report["stages"]] == ["range", "map", "batch"]
    assert report["epoch_length"] == 64
    assert report["scaling"]["workers"] >= 1
    assert "with 3 workers" in report["notes"][0]
    assert "cache was left out" in report["notes"][1]


STORING = """
import tensorflow as tf
def data():
    inner = lambda i: tf.data.Dataset.range(8 * i, 8 * i + 8).cache(tf.strings.format("STORES/inner{}", i))
    outer = tf.data.Dataset.range(6).flat_map(inner).cache("STORES/outer").snapshot("STORES/snapshot")
    return outer.unique().cache("STORES/reader").map(lambda i: (tf.fill([3], float(i)), i % 2))
"""


def test_profile_writes_no_cache_or_snapshot_here_or_on_the_workers(cluster, tmp_path):
    stores = tmp_path / "stores"
    stores.mkdir()
    (tmp_path / "storing_pipeline.py").write_text(STORING.replace("STORES", str(stores)))
    flags = ["--service", cluster.address, "--model", "mlp", "--batch-size", "4", "--duration", "0.5s", "--json", "-"]
    result = CliRunner().invoke(main, ["profile", f"{tmp_path / 'storing_pipeline.py'}:data", *flags])
    assert result.exit_code == 0, result.output
    assert ".batch(4) added" in json.loads(result.stdout)["notes"][0]
    assert not list(stores.iterdir())


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--workers", "2", "--noise-multiplier", "1", "--clip-norm", "1"], "Private training"),
        (["--workers", "2", "--service", "127.0.0.1:1"], "one of them"),
        (["--workers", "100000"], "1 to 256"),
        (["--service", "localhost"], "HOST:PORT"),
    ],
)
def test_train_refuses(tmp_path, flags, message):
    np.savez(tmp_path / "data.npz", x_train=np.zeros((4, 3)), y_train=np.arange(4) % 2)
    result = CliRunner().invoke(main, ["train", str(tmp_path / "data.npz"), *flags])
    assert result.exit_code == 2
    assert message in result.stderr


@pytest.mark.parametrize("address", ["host:5050", "grpc://host:5050", " grpc://host:5050/ "])
def test_addresses(address):
    assert checked_address(address) == "host:5050"


def test_an_unreachable_dispatcher():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unused.getsockname()[1]}"
        with pytest.raises(DsourceError, match=f"dispatcher answers at {address}"), serving(address, None):
            pass


def test_a_dispatcher_without_workers():
    dispatcher = tf.data.experimental.service.DispatchServer()
    port = keep_to_loopback()
    with pytest.raises(DsourceError, match="has no workers"), serving(f"127.0.0.1:{port}", None):
        pass
    dispatcher.stop()


def test_a_lost_dispatcher_raises_the_alarm_and_then_reports_a_reader_that_is_stuck(monkeypatch):
    monkeypatch.setattr("dsource.profiling.service.health._POLLS_BEFORE_STUCK", 1)
    servers = tf.data.experimental.service
    dispatcher = servers.DispatchServer()
    address = f"127.0.0.1:{keep_to_loopback()}"
    worker = servers.WorkerServer(servers.WorkerConfig(address, worker_address="127.0.0.1:%port%"))
    keep_to_loopback()
    alarms, stuck = queue.Queue(), queue.Queue()
    with contextlib.closing(Service(address, stuck.put)) as service:
        service.watch(alarms.put)
        dispatcher.stop()
        assert "dispatcher at" in alarms.get(timeout=300)
        assert stuck.get(timeout=300) == service.trouble
    worker.stop()


def test_the_servers_listen_on_loopback_only(cluster):
    if not (ss := shutil.which("ss")):
        pytest.skip("needs iproute2, which shows the device that a socket is tied to")
    lines = subprocess.run([ss, "-ltnp"], capture_output=True, text=True, check=True).stdout.splitlines()
    for server in (cluster.dispatcher, *cluster.workers):
        own = [line for line in lines if f"pid={server.pid}," in line]
        assert own
        assert all("%lo:" in line for line in own)


def test_a_killed_worker_ends_the_epoch_with_an_error_and_the_rest_are_stopped():
    with pytest.raises(DsourceError, match="lists the worker"), local_cluster(2) as cluster:
        with (
            pytest.raises(DsourceError, match=r"The worker at .* stopped answering"),
            serving(cluster.address, None) as serve,
        ):
            batches = iter(for_training(serve, Dataset.range(400).batch(2)))
            next(batches)
            cluster.workers[0].kill()
            list(batches)
        del batches
        with serving(cluster.address, None):
            pass
    assert have_ended([cluster.dispatcher, *cluster.workers])


PARENT = """
import sys
from dsource.profiling.service.cluster import local_cluster
with local_cluster(1):
    print(flush=True)
    sys.stdin.read()
"""


def test_the_servers_end_with_a_parent_that_cannot_clean_up(tmp_path):
    """SIGTERM and os._exit are the same case: the parent's pipes close, and none of its code runs."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", PARENT], cwd=tmp_path, **pipes) as parent:
        parent.stdout.readline()
        started = psutil.Process(parent.pid).children(recursive=True)
        os.kill(parent.pid, signal.SIGKILL)
    assert len(started) == 3
    assert have_ended(started)
