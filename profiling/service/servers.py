"""The program behind `--workers N`: it forks a dispatcher and N workers, and prints their ports and ids as JSON.

Every process ends once standard input closes, which the kernel sees to however the parent dies.
"""

import json
import os
import signal
import socket
import sys
from collections.abc import Callable
from typing import NoReturn

import psutil

# Forking after this import saves each worker seconds. It is safe as long as this process runs nothing in TensorFlow.
import tensorflow as tf
from tensorflow.core.protobuf import service_config_pb2

HOST = "127.0.0.1"
_LEADER = os.getpid()  # `local_cluster` gives this process a group of its own.


def main(workers: int) -> NoReturn:
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # No zombies.
    dispatcher = _fork(_dispatcher)
    started = [_fork(lambda: _worker(f"{HOST}:{dispatcher['port']}")) for _ in range(workers)]
    print(json.dumps({"address": f"{HOST}:{dispatcher['port']}", "pids": [s["pid"] for s in (dispatcher, *started)]}))
    sys.stdout.flush()
    _live_with_parent()


def _dispatcher() -> object:
    # Otherwise the workers would keep the buffers of an epoch that was left early for good.
    config = service_config_pb2.DispatcherConfig(
        protocol="grpc", gc_dynamic_sharding_jobs=True, job_gc_check_interval_ms=1000, job_gc_timeout_ms=1000
    )
    return tf.data.experimental.service.DispatchServer(config)


def _worker(dispatcher: str) -> object:
    service = tf.data.experimental.service
    # A worker frees a finished epoch at its next heartbeat.
    config = service.WorkerConfig(dispatcher, worker_address=f"{HOST}:%port%", heartbeat_interval_ms=500)
    return service.WorkerServer(config)


def _fork(start: Callable[[], object]) -> dict[str, int]:
    reading, writing = os.pipe()
    pid = os.fork()
    if not pid:
        _serve(start, writing)
    os.close(writing)
    with os.fdopen(reading) as pipe:
        port = pipe.read()
    if not port:
        _stop_all()
    return {"pid": pid, "port": int(port)}


def _serve(start: Callable[[], object], writing: int) -> NoReturn:
    try:
        _server = start()
        os.write(writing, str(keep_to_loopback()).encode())
    except Exception as error:
        print(f"{type(error).__name__}: {error}", file=sys.stderr, flush=True)
        os._exit(1)
    os.close(writing)
    _live_with_parent()


def keep_to_loopback() -> int:
    """Tie this process's listening sockets to the loopback device, and return their port.

    TensorFlow listens on every interface, has no setting for it, and runs any graph that it is sent.
    """
    listening = [c for c in psutil.Process().net_connections("tcp") if c.status == psutil.CONN_LISTEN]
    for connection in listening:
        with socket.socket(fileno=os.dup(connection.fd)) as listener:
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, b"lo")
    return listening[0].laddr.port


def _live_with_parent() -> NoReturn:
    sys.stdin.buffer.read()
    _stop_all()


def _stop_all() -> NoReturn:
    os.killpg(_LEADER, signal.SIGKILL)
    os._exit(1)


if __name__ == "__main__":
    main(int(sys.argv[1]))
