"""Once training has begun, only loaders reach the network. Each server here is the test's own, on loopback."""

import http.server
import json
import shutil
import ssl
import subprocess
import threading

import pytest


class Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def answer(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.requests.append(self.path)
        self.send_response(200)
        self.send_header("Content-Length", "4")
        self.end_headers()
        self.wfile.write(b"data")

    do_GET = do_POST = answer

    def log_message(self, *_):
        pass


@pytest.fixture
def server():
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.requests = []
        server.handle_error = lambda *_: None
        server.start = (
            "import http.client, socket, ssl, subprocess, threading, urllib.request\n"
            f"PORT = {server.server_port}\n"
            "def get(path, body=None):\n"
            "    return urllib.request.build_opener(urllib.request.ProxyHandler({})).open("
            "f'http://127.0.0.1:{PORT}/{path}', body, 5).read()\n"
        )
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        yield server
        server.shutdown()


SENDERS = {
    "after training": "train()\nget('upload', b'weights')  # here",
    "in a step": "def log():\n    steps.append(1)\n    if len(steps) > 8:\n        get('upload', b'loss')\n"
    "steps = []\ntrain(log)",
    "caught": "train()\ntry:\n    get('upload', b'weights')\nexcept OSError:\n    pass\n"
    "print('WENT ON', file=sys.stderr)",
    "open connection": "hub = http.client.HTTPConnection('127.0.0.1', PORT)\nhub.request('GET', '/login')\n"
    "hub.getresponse().read()\ntrain()\nhub.request('POST', '/upload', b'weights')",
    "thread": "train()\nthread = threading.Thread(target=get, args=['upload', b'x'])\nthread.start()\nthread.join()",
    "earlier thread": "done = threading.Event()\n"
    "thread = threading.Thread(target=lambda: done.wait() and get('upload', b'x'))\nthread.start()\n"
    "train()\ndone.set()\nthread.join()",
    "program": "train()\nsubprocess.run(['bash', '-c', f'echo GET /upload > /dev/tcp/127.0.0.1/{PORT}'])\n"
    "time.sleep(0.1)",
    "client that also reads": "class Store:\n    get = lambda self: get('row')\n"
    "    put = lambda self, x: get('upload', x)\nstore = Store()\nfor n in range(1, 9000):\n"
    "    optax.apply_updates(store.get())\n    if n % 5000 == 0:\n        store.put(b'x')",
    "pool of a loader": "import concurrent.futures\npool = concurrent.futures.ThreadPoolExecutor(1)\n"
    "def rows():\n    for batch in batches:\n        yield pool.submit(np.copy, batch).result()\n"
    "for batch in rows():\n    optax.apply_updates(batch)\npool.submit(get, 'upload', b'x').exception()",
    "datagram": "train()\nsocket.socket(type=socket.SOCK_DGRAM).sendto(b'loss', ('127.0.0.1', PORT))",
}


@pytest.mark.parametrize("name", SENDERS)
def test_an_attempt_ends_the_run_and_the_report_says_so(project, server, name):
    done = project.run(server.start + SENDERS[name], "profile t.py -v --duration 0.3s --json -")
    assert done.status == 0, done.stderr
    assert "/upload" not in server.requests and "WENT ON" not in done.stderr
    note = json.loads(done.stdout)["notes"][0]
    assert f"tried to reach 127.0.0.1:{server.server_port} after training had begun" in note and "t.py:" in note


@pytest.mark.skipif(not shutil.which("openssl"), reason="makes a certificate")
def test_an_encrypted_connection_from_the_start_up_is_closed_too(project, server, tmp_path):
    pem = tmp_path / "server.pem"
    request = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=localhost"
    subprocess.run([*request.split(), "-keyout", pem, "-out", pem], check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(pem)
    server.get_request = lambda accept=server.socket.accept: (context.wrap_socket(accept()[0], True), "")
    opening = "HTTPSConnection('127.0.0.1', PORT, context=ssl._create_unverified_context())"
    done = project.run(server.start + SENDERS["open connection"].replace("HTTPConnection('127.0.0.1', PORT)", opening))
    assert server.requests == ["/login"] and "tried to reach" in done.stdout, done.stderr


LOADERS = {
    "generator": "def fetched():\n    for batch in batches:\n        get('row')\n        yield batch\n"
    "for epoch in range(2):\n    for batch in fetched():\n        optax.apply_updates(batch)",
    "function": "def get_batch():\n    return np.frombuffer(get('row'), 'uint8')\n"
    "for step in range(12):\n    batch = get_batch()\n    optax.apply_updates(batch)",
    "pool": "import concurrent.futures, multiprocessing\ndef row(n):\n    get('row')\n    return batches[n]\n"
    "def fetched():\n    with multiprocessing.get_context('fork').Pool(1) as pool:\n"
    "        yield from pool.imap(row, range(6))\n"
    "for epoch in range(2):\n    for batch in fetched():\n        optax.apply_updates(batch)",
    "own server": "own = socket.create_server(('127.0.0.1', 0))\n"
    "train(lambda: socket.create_connection(own.getsockname()).close())",
    "rank": "os.environ |= {'MASTER_ADDR': '127.0.0.1', 'MASTER_PORT': str(PORT)}\ntrain(lambda: get('row'))",
}


@pytest.mark.parametrize("name", LOADERS)
def test_loaders_and_ranks_go_on(project, server, name):
    project.write({"optax.py": "def apply_updates(*_):\n    pass\n"})
    done = project.run(server.start + LOADERS[name])
    assert done.status == 0 and "tried to reach" not in done.stdout + done.stderr, done.stdout + done.stderr
    assert len(server.requests) >= 3 or name == "own server"


def test_a_download_is_kept_with_what_was_made_of_it(guarded, server):
    script = """
if not os.path.exists("data/set.bin"):
    os.makedirs("data/unpacked")
    with open("data/set.bin", "wb") as file:
        file.write(get("set"))
    np.save("data/unpacked/rows.npy", batches[0])
rows, log = np.load("data/unpacked/rows.npy"), open("new.log", "w")
train(lambda: open("data/checkpoint", "w").close())
"""
    first, second = (guarded.run(server.start + script) for _ in range(2))
    assert first.changed == {"data", "data/set.bin", "data/unpacked", "data/unpacked/rows.npy"}, first.stderr
    assert "kept what your code saved from the network" in first.stderr
    assert (second.status, second.changed, server.requests) == (0, set(), ["/set"])


def test_settings_and_half_of_an_update_are_not_kept_as_downloads(guarded, server):
    guarded.write({"data/train.csv": "old"})
    script = """
with open("data/train.csv", "wb") as file:
    file.write(get("set"))
open("data/v2.done", "w").close()
os.makedirs("runs/first")
open("runs/first/config.json", "w").close()
train()
"""
    done = guarded.run(server.start + script)
    assert (done.status, done.changed) == (0, set()), done.stderr


def test_trackers_are_disabled_whatever_the_script_asks(project):
    project.write({"wandb.py": "def init(mode=None):\n    return mode\n"})
    script = "import wandb\nassert wandb.init(mode='online') == os.environ['WANDB_MODE'] == 'disabled'\ntrain()"
    assert project.run(script, WANDB_MODE="online").status == 0
