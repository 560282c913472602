"""A dispatcher and worker processes on this machine."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass

import psutil

from dsource.errors import DsourceError

MAX_WORKERS = 256


@dataclass(frozen=True)
class Cluster:
    address: str
    dispatcher: psutil.Process
    workers: list[psutil.Process]


@contextlib.contextmanager
def local_cluster(workers: int) -> Iterator[Cluster]:
    """Start the processes, and stop them when the block ends or this process dies."""
    if not 1 <= workers <= MAX_WORKERS:
        raise DsourceError(f"--workers takes 1 to {MAX_WORKERS} processes, not {workers}.")
    if sys.platform != "linux":
        raise DsourceError(
            "--workers needs Linux, the only system where dsource can keep TensorFlow's servers off the network. "
            "Start a service yourself, and pass its address as --service."
        )
    _bypass_proxies()
    servers: list[psutil.Process] = []
    with (
        tempfile.TemporaryFile("w+", errors="replace") as log,
        subprocess.Popen(
            [sys.executable, "-P", "-m", "dsource.profiling.service.servers", str(workers)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log,
            env=os.environ | {"CUDA_VISIBLE_DEVICES": "-1", "TF_CPP_MIN_LOG_LEVEL": "3"},
            start_new_session=True,
        ) as launcher,
    ):
        try:
            assert launcher.stdout
            line = launcher.stdout.readline()
            if not line:
                log.seek(0)
                reason = "".join(log.read().strip().splitlines()[-1:]) or "They were killed."
                raise DsourceError(f"The local workers did not start. {reason}")
            started = json.loads(line)
            servers = [psutil.Process(pid) for pid in started["pids"]]
            yield Cluster(started["address"], servers[0], servers[1:])
        finally:
            # First the servers, while their parent is there to collect them.
            for server in servers:
                with contextlib.suppress(psutil.NoSuchProcess):
                    server.kill()
            psutil.wait_procs(servers, timeout=2)
            with contextlib.suppress(ProcessLookupError):
                os.killpg(launcher.pid, signal.SIGKILL)


def _bypass_proxies() -> None:
    """gRPC would send even loopback traffic to `http_proxy`."""
    hosts = os.environ.get("no_grpc_proxy") or os.environ.get("no_proxy", "")  # noqa: SIM112
    if "127.0.0.1" not in hosts.split(","):
        os.environ["no_grpc_proxy"] = f"{hosts},127.0.0.1".lstrip(",")  # noqa: SIM112
